kind: stages
stages:
  - steps: 0.5
    schedule:
      kind: multistep
      warmup: 500
      start_ratio: 0.3333333333333333
      warmup_method: linear
      milestones: [0.67, 0.89]
  - steps: 0.5
    schedule: ${..0.schedule}
