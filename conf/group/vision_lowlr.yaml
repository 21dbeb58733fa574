# python train.py group=vision_lowlr
no_decay: ???  # keeps the rule from optim.yaml, with any edits
vision:
  select: {role: vision}
  lr_mult: 0.1
