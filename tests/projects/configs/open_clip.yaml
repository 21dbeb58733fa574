optimizer: {_target_: torch.optim.AdamW, lr: 5e-4, weight_decay: 0.2, betas: [0.9, 0.98], eps: 1e-6}
group:
  no_decay: {select: {max_ndim: 1}, weight_decay: 0}
schedule: {kind: cosine, warmup: 10000, warmup_ramp: (t+1)/w}
