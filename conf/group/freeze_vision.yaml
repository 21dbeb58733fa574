# python train.py group=freeze_vision
no_decay: ???  # keeps the rule from optim.yaml, with any edits
freeze_vision:
  select: {role: vision}
  freeze: true
