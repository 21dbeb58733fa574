# python train.py schedule=one_cycle
# As fastai's fit_one_cycle: the lr rises for a quarter of the run, and momentum moves against it.
kind: curve
points: [[0, 0.04], [25%, 1], [100%, 1e-5]]
between: cosine
_momentum_:
  points: [[0, 0.95], ["${....points.1.0}", 0.85], [100%, 0.95]]
  between: cosine
