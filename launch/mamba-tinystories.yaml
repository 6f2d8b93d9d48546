# A Mamba of 64,822,272 parameters on TinyStories, on eight ranks. Needs `pip install datasets`.
# On one device: vlm train mamba-tinystories parallel.dp=1 parallel.tp=1 parallel.pp=1
model:
  language: {family: mamba, width: 1024, layers: 2, vocab_size: 50278, vocab_multiple: 8}
  tokenizer: openai-community/gpt2
data:
  train: roneneldan/TinyStories
  max_length: 2048
train:
  steps: 300
  batch_size: 16
  lr: 1.5e-3
  min_lr: 1.5e-4
  decay: cosine
  warmup_steps: 30
  warmup_style: from-zero
  weight_decay: 0.01
parallel: {dp: 2, tp: 2, pp: 2, schedule: 1f1b}
