# python train.py schedule=multistep
kind: multistep
milestones: [0.5, 0.75]
gamma: 0.1
