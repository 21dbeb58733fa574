optimizer: {_target_: torch.optim.SGD, lr: 0.02, momentum: 0.9, weight_decay: 1e-4}
schedule:
  kind: multistep
  milestones: [8 epochs, 11 epochs]
  warmup: 500
  warmup_ramp: t/(w-1)
  start_ratio: 0.001
