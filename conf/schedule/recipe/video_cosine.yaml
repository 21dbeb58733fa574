kind: cosine
warmup: 0.05
min_lr: 1e-5
mult_above_min: true
extend: 1
