# python train.py model=custom model._target_=torchvision.models.resnet18 +model.num_classes=10
_target_: ???
