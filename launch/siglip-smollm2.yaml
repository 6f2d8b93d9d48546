# A new vision-language model from two pretrained parts, small enough for a laptop.
#   vlm train siglip-smollm2 data.train=train.json
model:
  vision: google/siglip-base-patch16-224
  language: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.json
train:
  epochs: 3
