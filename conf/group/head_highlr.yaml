# python train.py group=head_highlr model=timm
no_decay: ???  # keeps the rule from optim.yaml, with any edits
head:
  select: {role: head}
  lr_mult: 10
