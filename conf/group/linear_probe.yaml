# python train.py group=linear_probe model=timm
no_decay: ???  # keeps the rule from optim.yaml, with any edits
linear_probe:
  select: all
  exclude: {role: head}
  freeze: true
