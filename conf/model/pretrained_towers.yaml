# python train.py model=pretrained_towers data.image_size=64 'group=[vision_lowlr,text_lowlr]'
kind: pretrained_towers
vision:
  name: resnet18.a1_in1k
  pretrained: true
text:
  name: sentence-transformers/all-MiniLM-L6-v2
  max_length: 77
