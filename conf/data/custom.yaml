# python train.py data=custom data._target_=torchvision.datasets.ImageFolder +data.root=photos
_target_: ???
image_size: null
prompt: "a photo of a {}"
val_share: 0.2
