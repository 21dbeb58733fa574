# python train.py optimizer=adamw
_target_: torch.optim.AdamW
lr: 1e-3
weight_decay: 0.05
betas: [0.9, 0.999]
