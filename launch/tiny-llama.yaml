# A Llama of 140 thousand parameters on two tensor-parallel ranks: a quick test of an installation.
# It trains on random tokens until you name some text: vlm train tiny-llama data.train=book.txt
model:
  language: {family: llama, width: 16, mlp_width: 32, layers: 4, heads: 8, kv_heads: 4, vocab_size: 4096, tied: false}
data:
  train: random
  max_length: 16
train:
  steps: 1000
  batch_size: 16
  lr: 3.0e-4
  min_lr: 1.0e-5
  decay: cosine
  warmup_steps: 100
  warmup_style: from-zero
  betas: [0.9, 0.95]
  weight_decay: 0.01
  clip: 1.0
parallel: {tp: 2}
