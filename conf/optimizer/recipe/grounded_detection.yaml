_target_: torch.optim.AdamW
lr: 1e-4
weight_decay: 0.05
