"""Train, tune and run Llama and Qwen models."""
