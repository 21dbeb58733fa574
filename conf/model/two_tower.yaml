# python train.py model=two_tower
kind: two_tower
vision:
  name: test_convnext
  pretrained: false
text:
  width: 64
  depth: 1
  heads: 4
  max_length: 128
