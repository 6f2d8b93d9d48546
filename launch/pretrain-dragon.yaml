# Pretrains a tiny Dragon on the bytes of any text: vlm train pretrain-dragon data.train=book.txt
# Under unit-scaled μP the rate also suits wider models. See docs/mup.md.
model:
  language: {base: dragon-tiny, mup: true}
data:
  max_length: 64
  valid_fraction: 0.1
train:
  steps: 300
  batch_size: 32
  lr: 0.5
  warmup_fraction: 0.05
  decay: linear
