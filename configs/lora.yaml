# A LoRA adapter over a dense model. It runs as it is, on a CPU too, and teaches the model to call itself Scops.
# For your own task, set model.source and data.train, and raise data.seq_len to hold your longest conversation.
model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16, alpha: 32, targets: all}
data: {train: "builtin:instructions", seq_len: 256, valid_fraction: 0.05}
train: {epochs: 3, batch_size: 2, log_every: 5, valid_every: 100}
optimizer: {lr: 1e-3, warmup_steps: 5, weight_decay: 0}
