# python train.py optimizer=fusedadamw
_target_: hydra_optim.optimizers.fused.fused_adam
lr: 1e-3
weight_decay: 0.05
adam_w_mode: true
backend: auto  # auto, apex or native
