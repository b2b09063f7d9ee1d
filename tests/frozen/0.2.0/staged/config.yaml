out: /elsewhere/staged
objective:
  name: lm
  label_smoothing: 0.0
  full_sentences: true
data:
  folds: null
  fold: null
  format: auto
  exclude: []
  encoding: auto
  documents: line
  special_tokens: auto
  sheet: auto
  text_field: auto
  pair_field: auto
  label_field: auto
  media_field: auto
  ignore_fields: []
  header: auto
  columns: null
  delimiter: auto
  quoting: auto
  on_error: stop
  skip_records: 0
  max_records: null
  max_seconds: 60.0
  token_dtype: auto
  version: 2
  train:
  - path: /elsewhere/sources/story.txt
  - format: text
    path: /elsewhere/sources/pairs.tsv
  valid: null
  seq_len: 16
  isolate_documents: true
  long_records: auto
  shuffle: true
  keep_split: false
  workers: auto
tokenizer:
  path: /elsewhere/tokenizer
  kind: auto
  vocab_size: 280
  merges: null
  lowercase: auto
  special_tokens: null
  trust_remote_code: false
target_tokenizer: null
image:
  size: auto
  patch_size: auto
  channels: auto
image_tokenizer:
  path: null
  vocab_size: auto
  steps: auto
  width: auto
audio: null
model:
  layers: 1
  width: 8
  heads: 2
  kv_heads: 2
  ffn_width: 16
  head_width: null
  dropout: 0.0
  init: null
  embedding_width: null
  embedding_norm: null
  scale_embeddings: null
  segments: null
  positions: null
  max_positions: null
  sinusoids: null
  relative_buckets: null
  rope_base: null
  rope_scaling: null
  encoder: null
  mask: null
  norm: null
  norm_eps: null
  norm_position: null
  window: null
  qk_norm: null
  attention_scale: null
  attention_bias: null
  residual_attention: null
  activation: null
  gated: null
  ffn_bias: null
  share_layers: null
  bidirectional: null
  kernel_size: null
  block_size: null
  pooling: null
  path: null
  family: qwen3
  implementation: auto
  config: null
  trust_remote_code: false
  lora: null
  trainable: auto
  size: auto
  stream_0: null
  stream_1: null
  tie_streams: null
  decoder_layers: 0
  share_embedding: null
  vocab_size: 280
  tie_embeddings: false
  head_bias: null
  logit_cap: null
  feature_size: null
  speech_channels: null
  speech_kernels: null
optim:
  name: adamw
  lr: 0.02
  schedule: linear
  warmup: 0.0
  decay: auto
  lr_floor: 0.0
  cycles: null
  power: null
  weight_decay: 0.1
  decayed: matrices
  betas:
  - 0.9
  - 0.95
  momentum: auto
  eps: 1.0e-08
  correct_bias: null
  clip: 1.0
  spike_threshold: 1.0
train:
  steps: 6
  tokens: null
  epochs: null
  minutes: null
  batch_size: 4
  micro_batch_size: 4
  stop_at: null
  extend: false
  take_over: false
  seed: 0
  device: cpu
  precision: fp32
  fp8: false
  cuda_graphs: false
  compile: false
  activation_checkpointing: false
  deterministic: true
  adversarial: null
stages:
- until: 0.34
  weights:
  - 1.0
  - 0.0
  batch_size: null
  seq_len: 12
- until: 0.67
  weights:
  - 3.0
  - 1.0
  batch_size: null
  seq_len: null
- until: null
  weights:
  - 1.0
  - 1.0
  batch_size: 2
  seq_len: 8
validation:
  every: auto
  tokens: auto
  metric: loss
  patience: null
  min_delta: 0.0
  tasks: []
checkpoint:
  every: 100
  keep: 1
  keep_every: null
  keep_weights: false
  keep_best: false
  background: auto
  export: true
  export_dtype: auto
parallel:
  processes: 1
  shard: auto
  replicas: 1
  tensor: 1
  context: 1
  pipeline: 1
  pipeline_chunks: auto
  keep_gathered: auto
  defer_reduce: auto
  offload: false
  timeout: 600.0
engine:
  workers: auto
  trials: auto
  ray: null
log:
  tensorboard: false
  wandb: null
  profile: null
hub:
  repo: null
  private: true
  every_save: false
