# @package _global_
# python train.py recipe=pretrain_lm
#
# For a language model from scratch: Muon on the hidden matrices, and AdamW on the rest.
defaults:
  - /group/muon@group  # not as the choice of group, so that group= beside the recipe adds to it
  - override /optimizer: recipe_pretrain_lm
  - override /schedule: wsd
  - _self_

group:
  muon:
    lr_mult: 1  # stated, like the next, so that a search moves it
    option_schedules:
      momentum: {points: [[0, 0.85], [10%, 0.95]]}
  embedding:
    select: {role: embedding}
    lr_mult: 1
    weight_decay_mult: 0

grad_clip:
  norm: 1
  skip_above_sigma: 6
  max_skips: 50
