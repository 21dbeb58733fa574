# @package _global_
# python train.py recipe=tower_optimizers roles.image.from_model=vision roles.text.from_model=text 'roles.joint.from_model=[connector,logit_scale]'
#
# One AdamW for each part of a two-tower model, and one for pruning gates, as in TinyCLIP.
defaults:
  - override /optimizer: recipe_tower_optimizers
  - override /group: none
  - _self_

roles:
  image: {from_model: image_named_params}
  text: {from_model: text_named_params}
  joint: {from_model: joint_named_params}
  gate: {contains: l0_module}

group:
  image:
    select: {role: image}
    exclude: {role: gate}
    optimizer: ${...optimizer}
    optional: true
  text:
    select: {role: text}
    exclude: {role: gate}
    optimizer: ${...optimizer}
    optional: true
  joint:
    select: {role: joint}
    exclude: {role: gate}
    optimizer: ${...optimizer}
    optional: true
  in_no_part:
    select: all
    exclude: {role: [image, text, joint]}
    forbid: true
  undecayed:
    select:
      any: [{max_ndim: 1}, {contains: [bn, ln, bias, logit_scale]}]
    weight_decay_mult: 0
    optional: true
  l0:
    select: {role: gate}
    optimizer: {_target_: torch.optim.AdamW, lr: 0.02, weight_decay: 0}
    optional: true
  lagrange:  # the multipliers of the sparsity constraint ascend
    select: {role: gate, contains: lambda}
    options: {maximize: true}
    optional: true
