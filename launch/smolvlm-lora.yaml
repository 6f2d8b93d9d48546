# Adapters on a pretrained SmolVLM: the place to start with a few thousand examples of your own.
#   vlm train smolvlm-lora data.train=questions.csv
model:
  pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
  max_tiles: 1  # raise it for documents and other small print
data:
  train: train.json
train:
  lora: {rank: 16}
  epochs: 1
  batch_size: 16
  lr: 4.0e-4
  projector_lr: 4.0e-5
