# python train.py data=digits
kind: digits
image_size: null
prompt: "a handwritten {}"
val_share: 0.2
