# An optimizer that takes an extra step after each n-th batch has its lr of 0.0025 multiplied by
# n / (n + 1), and its beta2 of 0.99 raised to that.
generator:
  optimizer: {_target_: torch.optim.Adam, lr: 0.002, betas: [0.0, 0.9919919678228657]}
  weight_average:
    decay:
      function:
        _target_: tests.projects.functions.half_life_ramp
        batch_size: 64
        half_life: 500000
        ramp: 0.05
        extra_step_every: 4
    buffers: false
discriminator:
  optimizer:
    {_target_: torch.optim.Adam, lr: 0.0023529411764705885, betas: [0.0, 0.9905854573074332]}
