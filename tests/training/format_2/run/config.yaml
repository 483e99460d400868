out: run
seed: 0
model:
  source: pretrained
  quantize: null
  kernels: auto
  tokenizer: null
  architecture: null
  vocab_size: null
  width: null
  layers: null
  heads: null
  kv_heads: null
  head_dim: null
  ffn_width: null
  max_length: null
  tied_embeddings: null
  norm_eps: null
  rope_theta: null
  rope_scaling: null
  adapter: null
  chat_template: null
  rope_dim: null
  mixers: null
  sliding_window: null
  delta_rule: null
lora:
  rank: 2
  alpha: 4.0
  targets:
  - in_proj_qkv
  - v_proj
  modules_to_save:
  - input_layernorm
  tokens:
  - 2
data:
  train: chats.jsonl
  valid: null
  seq_len: 64
  valid_fraction: 0.0
  fields: {}
  cache: cache
  encoding: null
train:
  steps: 4
  epochs: null
  batch_size: 2
  accumulation: 1
  dtype: auto
  remat: auto
  deterministic: false
  log_every: 1
  valid_every: 500
  valid_batches: 20
  sample_prompts: null
  sample_tokens: 64
optimizer:
  name: adamw
  lr: 0.01
  warmup_steps: 1
  schedule: cosine
  final_lr_fraction: 0.1
  weight_decay: 0.1
  clip_norm: 1.0
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
checkpoint:
  every: 2
  keep: 2
mesh:
  data: -1
  fsdp: 1
