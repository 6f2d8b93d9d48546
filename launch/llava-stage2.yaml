# LLaVA-1.5, stage 2: the decoder and the projector learn from instructions. The tower's layer and the padding to a
# square come with stage 1's model.
#   vlm train llava-stage2 data.train=llava_v1_5_mix665k.json data.images=images parallel.dp=8 parallel.zero=3
model:
  pretrained: runs/llava-stage1
data:
  train: llava_v1_5_mix665k.json
  max_length: 2048
  questions_per_image: 1
train:
  epochs: 1
  batch_size: 128
  lr: 2.0e-5
  decay: cosine
  warmup_fraction: 0.03
  betas: [0.9, 0.999]
output: runs/llava-stage2
