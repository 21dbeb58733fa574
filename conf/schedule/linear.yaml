# python train.py schedule=linear
kind: linear
warmup: 0.05
