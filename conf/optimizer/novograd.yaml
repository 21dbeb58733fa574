# python train.py optimizer=novograd
_target_: timm.optim.NvNovoGrad
lr: 1e-2
weight_decay: 1e-3
