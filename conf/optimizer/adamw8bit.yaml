# python train.py optimizer=adamw8bit
# It needs: pip install 'hydra-optim[bitsandbytes]'
_target_: bitsandbytes.optim.AdamW8bit
lr: 1e-3
weight_decay: 0.05
betas: [0.9, 0.999]
