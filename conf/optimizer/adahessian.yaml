# python train.py optimizer=adahessian
_target_: timm.optim.Adahessian
lr: 0.1
weight_decay: 0.0
