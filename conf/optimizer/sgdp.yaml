# python train.py optimizer=sgdp
_target_: timm.optim.SGDP
lr: 0.1
weight_decay: 1e-4
momentum: 0.9
nesterov: true
