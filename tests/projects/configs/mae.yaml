optimizer: {_target_: torch.optim.AdamW, lr: 1e-3, weight_decay: 0.05}
group:
  no_decay: {select: {role: no_decay}, weight_decay: 0}
  layer_decay: {select: all, layer_decay: 0.75}
# Its min_lr of 1e-6 is scaled for each layer too, so it is a ratio.
schedule: {kind: cosine, warmup: 5 epochs, start_ratio: 0, end_ratio: 1e-3}
