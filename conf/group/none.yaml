# python train.py group=none
no_decay: null
