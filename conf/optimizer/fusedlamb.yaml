# python train.py optimizer=fusedlamb
_target_: hydra_optim.optimizers.fused.fused_lamb
lr: 5e-3
weight_decay: 0.01
backend: auto  # auto, apex or native
