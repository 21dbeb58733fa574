format: 1
overrides:
- trainer.max_steps=3
- trainer.batch_size=16
- trainer.device=cpu
- model=custom
- model._target_=tests.training.toys.Net
- data=custom
- data._target_=tests.training.toys.blobs
- optimizer.lr=0.02
- trainer.max_steps=12
- trainer.log_every=3
- trainer.eval_every=4
- trainer.checkpoint_every=4
- +model.dropout=0.2
- +data.noise=0.1
- +group.body.select.name=body
- +group.body.lr_mult=0.5
- +group.body.freeze_until=3
- lookahead.k=3
- grad_clip.norm=0.5
- +model.width=4
- trainer.checkpoint_every=null
config:
  optimizer:
    _target_: torch.optim.AdamW
    lr: 0.02
    weight_decay: 0.05
    betas:
    - 0.9
    - 0.999
  group:
    no_decay:
      select:
        role: no_decay
      weight_decay_mult: 0
      optional: true
    body:
      select:
        name: body
      lr_mult: 0.5
      freeze_until: 3
  roles: {}
  lookahead:
    k: 3
    alpha: 0.5
    slow_init: start
  grad_clip:
    norm: 0.5
    norm_type: 2
    value: null
  schedule:
    kind: cosine
    warmup: 0.05
    warmup_method: null
    start_ratio: null
    end_ratio: null
    min_lr: null
    mult_above_min: null
    extend: null
    cycles: null
  weight_decay_schedule:
    kind: null
    end_ratio: null
  model:
    _target_: tests.training.toys.Net
    dropout: 0.2
    width: 4
  data:
    _target_: tests.training.toys.blobs
    image_size: null
    prompt: a photo of a {}
    val_share: 0.2
    noise: 0.1
  trainer:
    max_steps: 12
    batch_size: 16
    accumulate: 1
    precision: fp32
    device: cpu
    compile: false
    strategy: ddp
    find_unused_parameters: false
    workers: 0
    log_every: 3
    eval_every: 4
    checkpoint_every: null
    tensorboard: false
  seed: 0
  resume: null
  dry_run: false
  explain: null
origin: null
