# @package _global_
# python train.py recipe=video_segmentation roles.encoder.contains=vision.
#
# As in AOT. Its other choices:
#   schedule=recipe/video_cosine schedule.cycles=3
#   group.vectors.exclude=null    (no decay for the encoder's norm gains either)
defaults:
  - override /optimizer: recipe_video_segmentation
  - override /group: none
  - override /schedule: recipe_video_poly
  - _self_

grad_clip:
  norm: 5

roles:
  encoder: {contains: encoder.}

group:
  encoder:
    select: {role: encoder}
    lr_mult: 0.1
  vectors:
    select: {min_ndim: 1, max_ndim: 1}
    # The encoder's batch norms have frozen statistics, so their gains are decayed like weights.
    exclude: {role: encoder, exclude: {contains: bias}}
    weight_decay_mult: 0
    optional: true
  undecayed:
    select:
      contains: [absolute_pos_embed, relative_position_bias_table, relative_emb_v, conv_out]
    exclude: {min_ndim: 1, max_ndim: 1}
    weight_decay_mult: 0
    optional: true
  id_bank:
    select: {contains: patch_wise_id_bank}
    freeze_from: 0.5
    optional: true
