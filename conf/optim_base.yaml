# The library's keys, before any preset is chosen. Apps include optim.yaml, not this.
# Null is unset. Keys are listed so that the command line can set them without a `+`.
optimizer: ???

group:
  # Stated here once rather than in each preset, so that adding a preset cannot undo an edit to it.
  no_decay:
    select: {role: no_decay}
    weight_decay_mult: 0
    optional: true

roles: {}

lookahead:
  k: ${oc.select:..optimizer._lookahead_,null}  # off, unless optimizer=lookahead_NAME
  alpha: 0.5
  slow_init: start

grad_clip:
  norm: null
  norm_type: 2
  value: null
  skip_above_sigma: null
  max_skips: null

schedule:
  kind: null
  warmup: null
  warmup_method: null
  start_ratio: null
  end_ratio: null
  min_lr: null
  mult_above_min: null
  extend: null
  cycles: null
  warmup_ramp: null
  decay_from_start: null
  every: null
  cooldown_shape: null
  count_from: null
  own_clock: null
  points: null
  between: null
  function: null

weight_decay_schedule:
  kind: null
  end_ratio: null
  count_from: null
  points: null
  between: null
  function: null

option_schedules: null

weight_average:
  decay: null
  warmup: false
  every: null
  buffers: null

weight_rounding: auto

lr_transfer:
  base_model: null
  base_batch_size: null
  batch_size: null
