# LLaVA-1.5, stage 1: the projector alone learns from captions.
#   vlm train llava-stage1 data.train=blip_laion_cc_sbu_558k.json data.images=images parallel.dp=8
# Both models must be safetensors. If a hub copy has only pickled weights, save it once with transformers'
# save_pretrained and name that folder.
model:
  vision: openai/clip-vit-large-patch14-336
  language: lmsys/vicuna-7b-v1.5
  projector: llava
  vision_layer: -2
  image_fit: pad
data:
  train: blip_laion_cc_sbu_558k.json
  template: plain
  max_length: 2048
  questions_per_image: 1
train:
  freeze: [vision, language]
  epochs: 1
  batch_size: 256
  lr: 1.0e-3
  projector_lr: 1.0e-3
  decay: cosine
  warmup_fraction: 0.03
  betas: [0.9, 0.999]
output: runs/llava-stage1
