# python train.py augment=light
defaults: [none, _self_]

crop_scale: 0.7
hflip: 0.5
color_jitter: 0.2
