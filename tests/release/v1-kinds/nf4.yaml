model:
  pretrained: qwen3-vl
  quantize: nf4
data:
  train: rows.jsonl
train:
  steps: 4
  batch_size: 2
  lr: 0.01
  precision: fp32
  lora:
    rank: 2
  freeze:
  - vision
  - projector
output: nf4
