optimizer: {_target_: torch.optim.SGD, lr: 1.0}
schedule:
  kind: curve
  function:
    _target_: tests.projects.functions.rise_hold_square
    warmup: 8000
    fall_from: 70000
    fall: 30000
