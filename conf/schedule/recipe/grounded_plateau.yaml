kind: plateau
warmup: 500
start_ratio: 0.3333333333333333
warmup_method: linear
mode: max
patience: 5
gamma: 0.1
