# python train.py data=captions data.path=photos/captions.csv
kind: captions
path: null
val_path: null
root: null
image_column: null
text_column: null
encoding: utf-8
image_size: null
val_share: 0.2
