# The recipe calls its scheduler after each step, so the first step has the full lr.
optimizer: {_target_: torch.optim.AdamW, lr: 8e-4, betas: [0.9, 0.98], eps: 1e-9}
schedule:
  kind: curve
  function: {_target_: tests.projects.functions.noam_after_a_full_step, warmup: 50000}
grad_clip: {norm: 5}
