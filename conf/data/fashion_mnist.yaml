# python train.py data=fashion_mnist data.root=datasets data.download=true
kind: torchvision
name: FashionMNIST
root: null
download: false
image_size: null
prompt: "a photo of a {}"
