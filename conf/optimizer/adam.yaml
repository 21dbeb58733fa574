# python train.py optimizer=adam
_target_: torch.optim.Adam
lr: 1e-3
weight_decay: 0.0
betas: [0.9, 0.999]
