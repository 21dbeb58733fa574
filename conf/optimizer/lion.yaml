# python train.py optimizer=lion
_target_: timm.optim.Lion
lr: 1e-4
weight_decay: 0.5
