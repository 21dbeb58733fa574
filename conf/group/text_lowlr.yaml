# python train.py group=text_lowlr
no_decay: ???  # keeps the rule from optim.yaml, with any edits
text:
  select: {role: text}
  lr_mult: 0.1
