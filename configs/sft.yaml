# Instruction tuning of every weight, which takes 16 bytes a parameter before activations. It runs as it is.
# A model of billions of parameters wants a tenth of this learning rate.
model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:instructions", seq_len: 256, valid_fraction: 0.05}
train: {epochs: 3, batch_size: 2, log_every: 5, valid_every: 100}
optimizer: {lr: 1e-4, warmup_steps: 5, weight_decay: 0}
