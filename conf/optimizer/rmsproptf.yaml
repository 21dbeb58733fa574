# python train.py optimizer=rmsproptf
_target_: timm.optim.RMSpropTF
lr: 1e-3
weight_decay: 0.0
alpha: 0.9
momentum: 0.9
