# Pretrains a tiny Mamba on the bytes of any text, in minutes on a laptop:
#   vlm train pretrain-mamba data.train=book.txt
model:
  language: mamba-tiny
data:
  max_length: 128
  valid_fraction: 0.1
train:
  steps: 200
  batch_size: 8
  lr: 5.0e-3
  warmup_fraction: 0.05
  decay: linear
  weight_decay: 0.1
  valid_every: 100
  valid_samples: 256
