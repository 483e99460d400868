# A LoRA adapter over a frozen, quantized model, which stays packed in memory. It runs as it is.
# To tune the very file that you serve: model.source=model.gguf model.quantize=null
model: {source: HuggingFaceTB/SmolLM2-135M-Instruct, quantize: q4_k_m}
lora: {rank: 16, alpha: 32, targets: all}
data: {train: "builtin:instructions", seq_len: 256, valid_fraction: 0.05}
train: {epochs: 3, batch_size: 2, log_every: 5, valid_every: 100}
optimizer: {lr: 1e-3, warmup_steps: 5, weight_decay: 0}
