# python train.py group=muon
no_decay: ???  # keeps the rule from optim.yaml, with any edits
muon:
  select: {role: hidden_matrix}
  optimizer:
    _target_: timm.optim.Muon
    # Scaled to AdamW's update size, Muon can share its lr and decay.
    adjust_lr_fn: match_rms_adamw
    lr: ${....optimizer.lr}
    weight_decay: ${....optimizer.weight_decay}
