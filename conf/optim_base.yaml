# The library's nine keys, before any preset is chosen. Apps include optim.yaml, not this.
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

# Null is unset. The keys are listed so that the command line can set them without a `+`.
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

weight_decay_schedule:
  kind: null
  end_ratio: null

weight_average:
  decay: null
  warmup: false

weight_rounding: auto
