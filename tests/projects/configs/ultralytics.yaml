optimizer:
  {_target_: torch.optim.SGD, lr: 0.01, momentum: 0.937, nesterov: true, weight_decay: 5e-4}
schedule: &line
  kind: linear
  end_ratio: 0.01
  decay_from_start: true
  every: 1 epoch
  warmup: 3 epochs
  warmup_method: follow
  start_ratio: 0
group:
  no_decay: {select: {role: [norm, bias]}, weight_decay: 0}
  bias:
    select: {role: bias}
    schedule: {<<: *line, warmup: "${schedule.warmup}", start_ratio: 10}
option_schedules:
  momentum:
    points: [[0, 0.8], ["${schedule.warmup}", "${optimizer.momentum}"]]
grad_clip: {norm: 10}
weight_average:
  decay:
    function: {_target_: tests.projects.functions.exponential_ramp, decay: 0.9999, tau: 2000}
