optimizer: {_target_: torch.optim.Adam, lr: 0.012, betas: [0.9, 0.99]}
schedule: {kind: inverse_sqrt, warmup: 4883, timescale: 70000, decay_from_start: true}
weight_average:  # the first of its two
  decay:
    function: {_target_: tests.projects.functions.power_average, exponent: 17.972198602303447}
  buffers: false
