# LLaVA-1.5, stage 2 with adapters in place of the whole decoder.
#   vlm train llava-lora data.train=llava_v1_5_mix665k.json data.images=images parallel.dp=8
model:
  pretrained: runs/llava-stage1
data:
  train: llava_v1_5_mix665k.json
  max_length: 2048
  questions_per_image: 1
train:
  lora: {rank: 128, alpha: 256}
  epochs: 1
  batch_size: 128
  lr: 2.0e-4
  projector_lr: 2.0e-5
  decay: cosine
  warmup_fraction: 0.03
  betas: [0.9, 0.999]
output: runs/llava-lora
