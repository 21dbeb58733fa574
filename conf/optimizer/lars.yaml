# python train.py optimizer=lars
_target_: timm.optim.Lars
lr: 1.0
weight_decay: 1e-4
