# python train.py schedule=inverse_sqrt
kind: inverse_sqrt
warmup: 0.05  # for a run with no set length, give steps or epochs
timescale: null
