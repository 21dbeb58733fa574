# For your own app:
#   defaults: [optim, _self_]
#   hydra: {searchpath: [pkg://hydra_optim.conf]}
defaults:
  - optim_base
  - optimizer: adamw
  - group: no_decay
  - schedule: constant
  - recipe: null
  - _self_
