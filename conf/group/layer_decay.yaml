# python train.py group=layer_decay
no_decay: ???  # keeps the rule from optim.yaml, with any edits
layer_decay:
  select: all
  layer_decay: 0.75
