# python train.py data=image_folder data.root=photos
kind: image_folder
root: null
image_size: null
prompt: "a photo of a {}"
val_share: 0.2
