"""Hugging Face's format: config.json and safetensors files in a folder."""
