# python train.py schedule=cosine
kind: cosine
warmup: 0.05
