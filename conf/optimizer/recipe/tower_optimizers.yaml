_target_: torch.optim.AdamW
lr: 5e-4
weight_decay: 0.2
betas: [0.9, 0.98]
eps: 1e-6
