# python train.py model=timm model.name=resnet18
kind: timm
name: resnet18
pretrained: false
