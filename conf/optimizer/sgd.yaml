# python train.py optimizer=sgd
_target_: torch.optim.SGD
lr: 0.1
weight_decay: 1e-4
momentum: 0.9
nesterov: true  # as timm names it; optimizer=momentum is the plain kind
