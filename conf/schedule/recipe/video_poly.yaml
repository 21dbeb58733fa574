kind: poly
power: 0.9
warmup: 0.05
min_lr: 1e-5
mult_above_min: true
extend: 1
