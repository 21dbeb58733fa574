# python train.py schedule=constant
kind: constant
