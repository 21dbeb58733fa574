optimizer: {_target_: torch.optim.AdamW, lr: 1e-4, weight_decay: 1e-4}
group:
  backbone: {select: {contains: backbone}, lr: 1e-5}
schedule: {kind: multistep, drop_every: 200 epochs}
grad_clip: {norm: 0.1}
