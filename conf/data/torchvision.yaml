# python train.py data=torchvision data.name=CIFAR100 data.root=datasets data.download=true
kind: torchvision
name: ???
root: null
download: false
image_size: null
prompt: "a photo of a {}"
