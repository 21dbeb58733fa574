# Ends `python train.py -m ...` with a ranked table, summary.csv and plots.
callbacks:
  summary:
    _target_: hydra_optim.training.sweep.RecordJobs
