# python train.py group=lora_plus model._target_=YOUR_LORA_MODEL
no_decay: ???  # keeps the rule from optim.yaml, with any edits
lora_plus:  # Hayou et al. 2024: the B matrices learn faster than the A matrices
  select: {role: adapter, regex: 'lora_(embedding_)?B'}
  lr_mult: 16
