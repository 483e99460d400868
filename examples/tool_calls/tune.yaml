# docs/tutorial.md: a LoRA adapter over base.gguf, which stays packed in memory.
out: runs/tools
model: {source: base.gguf, chat_template: examples/tool_calls/template.jinja}
lora: {rank: 16, alpha: 32, targets: all}
data: {train: train.jsonl, seq_len: 128, valid_fraction: 0}
train: {epochs: 1, batch_size: 2, log_every: 10}
optimizer: {lr: 1e-3, warmup_steps: 4, weight_decay: 0}
