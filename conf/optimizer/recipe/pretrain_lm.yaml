_target_: torch.optim.AdamW
lr: 3e-3
betas: [0.9, 0.95]
weight_decay: 0.1
