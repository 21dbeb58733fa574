# python train.py optimizer=nadam
_target_: torch.optim.NAdam
lr: 2e-3
weight_decay: 0.0
betas: [0.9, 0.999]
