# Pretrains a tiny GPT-2 on the bytes of any text, in minutes on a laptop:
#   vlm train pretrain-gpt2 data.train=book.txt
model:
  language: {base: gpt2-tiny, layers: 2, init_std: 0.05}
data:
  max_length: 128
  valid_fraction: 0.1
train:
  steps: 1300
  batch_size: 8
  lr: 4.0e-3
  warmup_fraction: 0.05
  decay: linear
  weight_decay: 0.1
  valid_every: 325
  valid_samples: 256
