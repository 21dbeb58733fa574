# python train.py optimizer=adafactor
_target_: timm.optim.Adafactor
lr: 1e-3  # null leaves the step size to Adafactor
weight_decay: 0.0
