optimizer: {_target_: torch.optim.Adam, lr: 3e-4, eps: 1e-5}
schedule: {kind: linear, own_clock: true}  # stepped with the environment
grad_clip: {norm: 0.5}
