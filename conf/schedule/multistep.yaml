# python train.py schedule=multistep
kind: multistep
milestones: [0.5, 0.75]
drop_every: null  # instead of milestones
gamma: 0.1
