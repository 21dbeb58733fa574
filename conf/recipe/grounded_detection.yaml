# @package _global_
# python train.py recipe=grounded_detection roles.language_backbone.contains=text. roles.image_backbone.contains=vision. schedule.warmup=0.05
#
# As in GLIP and its descendants. Their other choices:
#   optimizer=momentum optimizer.lr=1e-4 optimizer.weight_decay=0.05
#   schedule=recipe/grounded_cosine, recipe/grounded_plateau or recipe/grounded_stages
defaults:
  - override /optimizer: recipe_grounded_detection
  - override /group: none
  - override /schedule: recipe_grounded_multistep
  - _self_

grad_clip:
  norm: 1

roles:
  language_backbone: {contains: language_backbone}
  image_backbone: {contains: backbone.body, exclude: {contains: language_backbone.body}}

group:
  language:
    select: {role: language_backbone}
    lr: 1e-5
  backbone:
    select: {role: image_backbone}
    lr_mult: 0.1
  fusion:
    select: {contains: t2i}
    lr_mult: 5
    optional: true
  bias:
    select: {contains: bias}
    lr_mult: 2
    weight_decay: 0
  norm:
    select: {regex: '[Nn]orm'}
    weight_decay_mult: 1
