kind: multistep
warmup: 500
start_ratio: 0.3333333333333333
warmup_method: linear
milestones: [0.67, 0.89]
gamma: 0.1
