# python train.py optimizer=radam
_target_: torch.optim.RAdam
lr: 1e-3
weight_decay: 0.05
betas: [0.9, 0.999]
decoupled_weight_decay: true
