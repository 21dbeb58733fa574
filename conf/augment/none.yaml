# python train.py augment=none
crop_scale: null # the least share of an image that a random crop keeps
hflip: null # the chance of a mirror image
color_jitter: null
auto_augment: null # one of timm's policies
mixup: null # mixup and cutmix each take their alpha
cutmix: null
label_smoothing: null
