# For a node that goes through hydra.utils.instantiate, which then passes it on as a plain dict:
#   defaults: [/optim_node@optim, _self_]
defaults:
  - optim
  - _self_

_target_: builtins.dict
_recursive_: false
_convert_: all
