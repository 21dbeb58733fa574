# python train.py optimizer=fusednovograd
_target_: hydra_optim.optimizers.fused.fused_novograd
lr: 1e-2
weight_decay: 1e-3
betas: [0.95, 0.98]
backend: auto  # auto, apex or native
