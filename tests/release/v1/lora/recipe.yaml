model:
  language:
    base: llama-tiny
    width: 8
    layers: 2
    heads: 2
    kv_heads: 2
    mlp_width: 12
    tied: true
    init_std: 0.2
  vision:
    base: vit-tiny
    image_size: 16
    width: 8
    layers: 1
    heads: 2
    mlp_width: 8
  pretrained: null
  tokenizer: null
  projector: null
  pixel_shuffle: null
  vision_layer: null
  image_fit: null
  max_tiles: null
data:
  train: /srv/example/train.json
  valid: null
  valid_fraction: 0.0
  images: null
  max_length: 2048
  on_error: stop
  questions_per_image: null
  template: chat
  special_tokens: []
  encoding: null
  delimiter: null
  sheet: null
  text_column: null
  concatenate: false
  add_eos: true
  reset_at_documents: true
  stages: []
  seed: null
  workers: null
train:
  epochs: 1.0
  steps: 4
  batch_size: 4
  seed: 0
  lr: 0.03
  projector_lr: 0.03
  vision_lr: 0.03
  freeze:
  - vision
  lora:
    rank: 2
    alpha: null
    parts:
    - language
    targets: null
  warmup_fraction: 0.03
  warmup_steps: null
  warmup_style: linear
  decay: cosine
  decay_start: null
  decay_steps: null
  min_lr: 0.0
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  no_weight_decay: null
  clip: 1.0
  label_smoothing: 0.0
  precision: fp32
  optimizer_state: fp32
  share_prefix: true
  token_budget: null
  recompute: null
  compile: null
  feature_cache_gib: 2.0
  valid_every: null
  valid_samples: 1024
  checkpoint_every: 500
  keep_checkpoints: 3
  allow_changes: false
  trackers: []
eval: null
parallel:
  dp: 1
  tp: 1
  pp: 1
  zero: 0
  offload: false
  sequence_parallel: false
  schedule: 1f1b
  engine: torch
  deepspeed: null
output: /srv/example/lora
