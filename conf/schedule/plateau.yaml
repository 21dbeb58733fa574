# python train.py schedule=plateau
kind: plateau
mode: min
patience: 10
gamma: 0.1
