# python train.py optimizer=adadelta
_target_: torch.optim.Adadelta
lr: 1.0
weight_decay: 0.0
