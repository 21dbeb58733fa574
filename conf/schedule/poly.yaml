# python train.py schedule=poly
kind: poly
warmup: 0.05
power: 0.9
