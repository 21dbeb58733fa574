optimizer: {_target_: torch.optim.AdamW, lr: 5e-6, weight_decay: 0.1}
group:
  no_decay:
    select: {any: [{contains: bias}, {module: LayerNorm}]}
    weight_decay: 0
  encoder: {select: {name: backbone}, lr: 3e-6}
  layer_decay: {select: {name: backbone}, exclude: {contains: pos_embed}, layer_decay: 0.9}
schedule: {kind: cosine, end_ratio: 0.1}
grad_clip: {norm: 0.1}
