warmup_epochs: 5
optimizer: {_target_: torch.optim.SGD, lr: 0.5, momentum: 0.9, weight_decay: 2e-5}
group:
  no_decay: {select: {role: norm}, weight_decay: 0}
schedule:
  kind: cosine
  warmup: ${warmup_epochs} epochs
  start_ratio: 0.01
  every: 1 epoch
weight_average:
  decay:
    function:
      _target_: tests.projects.functions.interval_within_epochs
      decay: 0.99998
      every: 32
      batch_size: 1024
      steps_per_epoch: 1252
      warmup: ${warmup_epochs}
