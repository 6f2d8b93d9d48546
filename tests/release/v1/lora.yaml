model:
  vision:
    base: vit-tiny
    image_size: 16
    width: 8
    layers: 1
    heads: 2
    mlp_width: 8
  language:
    base: llama-tiny
    width: 8
    layers: 2
    heads: 2
    kv_heads: 2
    mlp_width: 12
    tied: true
    init_std: 0.2
data:
  train: train.json
train:
  steps: 4
  batch_size: 4
  lr: 0.03
  lora:
    rank: 2
output: lora
