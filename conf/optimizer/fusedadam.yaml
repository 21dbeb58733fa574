# python train.py optimizer=fusedadam
_target_: hydra_optim.optimizers.fused.fused_adam
lr: 1e-3
weight_decay: 0.0
adam_w_mode: false
backend: auto  # auto, apex or native
