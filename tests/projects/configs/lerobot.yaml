optimizer: {_target_: torch.optim.AdamW, lr: 2.5e-5, betas: [0.9, 0.95], weight_decay: 0.01}
schedule:
  kind: cosine
  decay_from_start: true
  warmup: 1000
  warmup_ramp: (t+1)/(w+1)
  start_ratio: 0
  min_lr: 2.5e-6
grad_clip: {norm: 1}
