# python train.py optimizer=rmsprop
_target_: torch.optim.RMSprop
lr: 1e-4
weight_decay: 0.0
alpha: 0.9
momentum: 0.9
