# @package _global_
# python train.py recipe=model_hooks
#
# The model says what is not decayed and what learns slowly. Each of its hooks may be absent.
defaults:
  - override /optimizer: recipe_model_hooks
  - override /group: none
  - _self_

group:
  undecayed:
    select:
      any:
        - {min_ndim: 1, max_ndim: 1}
        - {name: '*.bias'}
        - {from_model: no_weight_decay}
        - {keywords_from_model: no_weight_decay_keywords}
    weight_decay_mult: 0
    optional: true
  lower_lr:
    select: all
    lr_mult_from_model: lower_lr_kvs
    optional: true
