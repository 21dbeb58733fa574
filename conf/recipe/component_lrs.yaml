# @package _global_
# python train.py recipe=component_lrs
#
# An lr for each top-level component. The last match wins, so the strongest claim comes last.
defaults:
  - override /optimizer: recipe_component_lrs
  - override /group: none
  - _self_

group:
  prompt:
    select: {regex: '^[^.]*prompt'}
    lr: 1e-3
    optional: true
  text:
    select: {regex: '^[^.]*model_text'}
    lr: 2e-5
    optional: true
  vision:
    select: {regex: '^[^.]*model_vision'}
    lr: 1e-5
    optional: true
  connector:
    select: {regex: '^[^.]*connector'}
    lr: 2e-4
    optional: true
