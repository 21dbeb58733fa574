# python train.py schedule=stages
kind: stages
stages:
  - steps: 0.5
    schedule: {kind: cosine, warmup: 0.1}
  - steps: 0.5
    schedule: {kind: cosine, warmup: 0.1}
