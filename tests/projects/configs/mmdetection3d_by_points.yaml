# Points reach the peak, which mmengine misses by one step. In a run of real length that is 3e-8.
turn: 40%
optimizer: {_target_: torch.optim.AdamW, lr: 0.0018, betas: [0.95, 0.99], weight_decay: 0.01}
schedule:
  kind: curve
  points: [[0, 1], ["${turn}", 10], [100%, 1e-4]]
  between: cosine
option_schedules:
  momentum:  # Adam cannot take a step at exactly 1
    points: [[0, 0.95], ["${turn}", 0.8947368421052632], [100%, 0.999999999]]
    between: cosine
grad_clip: {norm: 10}
