turn: 0.4
optimizer: {_target_: torch.optim.AdamW, lr: 0.0018, betas: [0.95, 0.99], weight_decay: 0.01}
schedule:
  kind: curve
  function:
    _target_: tests.projects.functions.two_cosines
    turn: ${turn}
    values: [1, 10, 1e-4]
option_schedules:
  momentum:
    function:
      _target_: tests.projects.functions.two_cosines
      turn: ${turn}
      values: [0.95, 0.8947368421052632, 1]
grad_clip: {norm: 10}
