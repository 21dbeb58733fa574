# timm's Muon stands in for the project's own class, so only the values are compared.
optimizer: {_target_: torch.optim.AdamW, lr: 0.2, betas: [0.8, 0.95], eps: 1e-10, weight_decay: 0}
schedule:
  {kind: wsd, warmup: 40, warmup_ramp: (t+1)/w, start_ratio: 0, cooldown: 65%, end_ratio: 0.05}
group:
  embedding: {select: {name: backbone.patch_embed.weight}, lr: 0.3, weight_decay: 0.001}
  value_embedding: {select: {name: head.fc.weight}, lr: 0.15, weight_decay: 0.01}
  lm_head: {select: {name: head.last_layer.weight}, lr: 0.008, weight_decay: 0.01}
  residual: {select: {name: backbone.norm.weight}, lr: 0.005, weight_decay: 0.05}
  x0: {select: {name: backbone.pos_embed}, lr: 0.5, options: {betas: [0.96, 0.95]}}
  muon:
    select: {name: backbone.blocks, min_ndim: 2}
    optimizer: {_target_: timm.optim.Muon, lr: 0.02, weight_decay: 0.28}
    options: {use_fallback: false}  # the tiny model's matrices are too thin for Muon otherwise
    weight_decay_schedule: {kind: cosine, end_ratio: 0}
    option_schedules:
      momentum:
        points: [[0, 0.85], [400, 0.97], [35%, 0.97], [100%, 0.9]]
