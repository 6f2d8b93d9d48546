model:
  language: null
  vision: null
  pretrained: /srv/example/gemma3
  adapter: null
  tokenizer: null
  projector: null
  pixel_shuffle: null
  vision_layer: null
  image_fit: null
  max_tiles: null
  max_image_tokens: null
  video: null
  implementation: auto
  quantize: null
data:
  train: /srv/example/rows.jsonl
  valid: null
  valid_fraction: 0.0
  exclude_held_out: true
  columns:
    image: []
    question: null
    answer: null
    answers: null
    caption: null
    messages: null
    options: []
    answer_as: null
    context: []
    hint: null
    system: null
    reasoning: null
    tools: null
    id: null
    split: null
    prediction: null
    ignore: []
    verbatim: []
  images: null
  bit_depth: null
  max_length: 2048
  on_error: stop
  questions_per_image: null
  template: chat
  special_tokens: []
  content_tokens: true
  thinking: null
  encoding: null
  delimiter: null
  quotes: null
  sheet: null
  text_column: null
  concatenate: false
  add_eos: true
  reset_at_documents: true
  stages: []
  seed: null
  workers: null
train:
  objective: auto
  dpo:
    beta: 0.1
    sft: 0.0
  orpo:
    beta: 0.1
    sft: 1.0
  simpo:
    beta: 2.0
    gamma: 0.5
    sft: 0.0
  grpo:
    group: 8
    rewards:
      exact: 1.0
    max_new_tokens: 256
    temperature: 1.0
    beta: 0.0
    mask_cut: false
  epochs: 1.0
  steps: 4
  batch_size: 2
  seed: 0
  lr: 0.01
  projector_lr: 0.01
  vision_lr: 0.001
  freeze:
  - vision
  - projector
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
  balance_loss: null
  precision: fp32
  optimizer_state: fp32
  share_prefix: true
  pack: true
  token_budget: null
  recompute: null
  compile: null
  feature_cache_gib: 2.0
  valid_every: null
  valid_samples: 1024
  shown_samples: 4
  patience: null
  checkpoint_every: 500
  keep_checkpoints: 3
  allow_changes: false
  trackers: []
eval: null
parallel:
  dp: 1
  tp: 1
  pp: 1
  ep: 1
  cp: 1
  zero: 0
  offload: false
  sequence_parallel: false
  schedule: 1f1b
  engine: torch
  deepspeed: null
output: /srv/example/transformers
