optimizer: {_target_: timm.optim.Lars, lr: 1.2, momentum: 0.9, weight_decay: 1e-6}
group:
  no_decay:
    select: {any: [{role: [norm, bias]}, {name: head.last_layer}]}
    weight_decay: 0
schedule:
  kind: cosine
  warmup: 10 epochs
  warmup_ramp: (t+1)/w
  start_ratio: 0
  end_ratio: 0.001
  extend: -1
