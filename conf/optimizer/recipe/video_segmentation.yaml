_target_: torch.optim.AdamW
lr: 2e-4
weight_decay: 0.07
