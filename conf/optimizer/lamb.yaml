# python train.py optimizer=lamb
_target_: timm.optim.Lamb
lr: 5e-3
weight_decay: 0.01
