out: run
seed: 0
model:
  source: null
  quantize: null
  kernels: auto
  tokenizer: null
  architecture: null
  vocab_size: 270
  width: 8
  layers: 1
  heads: 2
  kv_heads: null
  head_dim: null
  ffn_width: 8
  max_length: null
  tied_embeddings: null
  norm_eps: null
  rope_theta: null
  rope_scaling: null
lora: null
data:
  train: text.txt
  valid: null
  seq_len: 8
  valid_fraction: 0.0
  fields: {}
  cache: cache
train:
  steps: 4
  epochs: null
  batch_size: 2
  accumulation: 1
  dtype: auto
  remat: auto
  deterministic: false
  log_every: 1
  valid_every: 250
  valid_batches: 20
optimizer:
  name: adamw
  lr: 0.03
  warmup_steps: 1
  schedule: cosine
  final_lr_fraction: 0.1
  weight_decay: 0.1
  clip_norm: 1.0
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
checkpoint:
  every: 250
  keep: 2
mesh:
  data: -1
  fsdp: 1
