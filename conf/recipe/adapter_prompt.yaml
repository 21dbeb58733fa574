# @package _global_
# python train.py recipe=adapter_prompt
#
# Adapters and prompts learn faster than the model around them. Where a name has both, prompt wins.
defaults:
  - override /optimizer: recipe_component_lrs
  - override /group: none
  - _self_

group:
  adapter:
    select: {contains: adapter}
    lr: 5e-4
    optional: true
  prompt:
    select: {contains: prompt}
    lr: 1e-3
    optional: true
