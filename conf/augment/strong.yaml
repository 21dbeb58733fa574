# python train.py augment=strong
defaults: [none, _self_]

crop_scale: 0.35
hflip: 0.5
auto_augment: rand-m9-mstd0.5-inc1
mixup: 0.8
cutmix: 1.0
label_smoothing: 0.1
