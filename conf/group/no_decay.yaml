# python train.py group=no_decay
no_decay: ???  # keeps the rule from optim.yaml, with any edits
