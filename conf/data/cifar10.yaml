# python train.py data=cifar10 data.root=datasets data.download=true
kind: torchvision
name: CIFAR10
root: null
download: false
image_size: null
prompt: "a photo of a {}"
