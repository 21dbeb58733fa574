# python train.py schedule=wsd
kind: wsd
warmup: 0.05
cooldown: 0.2
