# A small model that learns the look of Python's documentation in about a minute on a laptop's CPU.
model: {vocab_size: 2048, width: 128, layers: 2, heads: 2, ffn_width: 256}
data: {train: "builtin:python-docs", seq_len: 128}
train: {steps: 1000, batch_size: 8, log_every: 50, valid_every: 250}
optimizer: {lr: 2.5e-3, warmup_steps: 40}
checkpoint: {every: 250}
