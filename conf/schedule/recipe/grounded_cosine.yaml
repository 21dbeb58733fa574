kind: cosine
warmup: 500
start_ratio: 0.3333333333333333
warmup_method: linear
min_lr: 1e-6
extend: ${.warmup}
