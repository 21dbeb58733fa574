optimizer: {_target_: torch.optim.AdamW, lr: 6e-4, weight_decay: 0.1, betas: [0.9, 0.95]}
group:
  no_decay: {select: {max_ndim: 1}, weight_decay: 0}
schedule: {kind: cosine, warmup: 2000, warmup_ramp: (t+1)/(w+1), start_ratio: 0, min_lr: 6e-5}
grad_clip: {norm: 1}
