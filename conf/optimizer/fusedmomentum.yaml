# python train.py optimizer=fusedmomentum
_target_: hydra_optim.optimizers.fused.fused_sgd
lr: 0.1
weight_decay: 1e-4
momentum: 0.9
backend: auto  # auto, apex or native
