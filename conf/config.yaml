# python train.py optimizer=adamw group=vision_lowlr
defaults:
  - optim_base
  - optimizer: adamw
  - group: no_decay
  - schedule: cosine
  - model: two_tower
  - data: digits
  - augment: none
  - recipe: null
  - hydra/sweeps
  - override hydra/job_logging: stdout
  - _self_

trainer:
  max_steps: 300 # optimizer steps; with 0, the weights of `init` are only scored
  epochs: null # if set, decides the number of steps
  batch_size: 64 # examples in one pass, over all ranks together
  accumulate: 1 # passes in one optimizer step
  precision: fp32 # fp32, bf16 or fp16
  device: auto # auto, cpu, cuda, cuda:1, xpu, mps
  compile: false
  strategy: ddp # under torchrun: ddp or fsdp
  find_unused_parameters: false # for ddp, if some trainable parameters get no gradient
  workers: 0 # processes that load data
  log_every: 10
  eval_every: 50 # steps, or '1 epoch'; null: only at the end
  checkpoint_every: 100 # null: only at the end, and when interrupted
  tensorboard: false
  init: null # a run's folder or a weights file to start from
  select: last # last or best: whose weights and scores are the result
  patience: null # stop after this many evaluations without a gain
  keep: all # what a finished run leaves: all, model or scores

seed: 0
resume: null # a run's folder
dry_run: false # print the plan and draw the schedule; load no data or weights
explain: null # a pattern: print why those parameters got their values

hydra:
  # To the microsecond, so that runs started together by a script get a folder each.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  # The job writes run.yaml and train.log itself, once it knows that the folder is its own.
  output_subdir: null
  job:
    name: train
  job_logging:
    root:
      level: WARNING
    loggers:
      hydra_optim:
        level: INFO
  callbacks:
    launch:
      _target_: hydra_optim.training.launching.LaunchHooks
  help:
    app_name: hydra-optim
    header: |
      Train a model with an optimizer made from config.

        python train.py optimizer=adamw group=vision_lowlr
        python train.py 'group=[vision_lowlr,text_lowlr]' lookahead.k=6 dry_run=true
        python train.py -m group=vision_lowlr group.vision.lr_mult=0.01,0.1,1
        python train.py resume=FOLDER
        python train.py trainer.init=FOLDER trainer.max_steps=0 data=image_folder data.root=test
