# The same scheduler, in a recipe that builds its optimizer with an lr of 0.
optimizer: {_target_: torch.optim.AdamW, lr: 8e-4, betas: [0.9, 0.98], eps: 1e-9}
schedule: {kind: inverse_sqrt, warmup: 50000}
grad_clip: {norm: 5}
