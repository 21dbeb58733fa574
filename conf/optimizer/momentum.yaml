# python train.py optimizer=momentum
_target_: torch.optim.SGD
lr: 0.1
weight_decay: 1e-4
momentum: 0.9
