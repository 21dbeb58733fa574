# python train.py optimizer=adamp
_target_: timm.optim.AdamP
lr: 1e-3
weight_decay: 0.05
wd_ratio: 0.01
nesterov: true
