optimizer: {_target_: torch.optim.AdamW, lr: 0.004, weight_decay: 0.04}
group:
  no_decay: {select: {role: [norm, bias]}, weight_decay: 0}
  backbone: {select: {name: backbone}, layer_decay: 0.9, grad_clip: {norm: 3}}
  head: {select: {name: head}, grad_clip: {norm: 3}}
  patch_embed: {select: {contains: patch_embed}, lr_mult: 0.2}
  last_layer: {select: {contains: last_layer}, freeze_until: 1 epoch, optional: true}
# Its min_lr of 1e-6 is scaled for each layer too, so it is a ratio.
schedule: {kind: cosine, warmup: 10 epochs, warmup_ramp: t/(w-1), start_ratio: 0, end_ratio: 2.5e-4}
weight_decay_schedule: {kind: cosine, end_ratio: 10}
weight_average:
  decay:
    points: [[0, 0.992], [100%, 1]]
    between: cosine
  buffers: false
