"""Llama 2 and 3, and SmolLM2."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from model.families.family import Family, GGUFSpelling, HFSpelling, ParamPath, Settings
from model.families.layout import Layout

if TYPE_CHECKING:
    from model.config import ModelConfig


class LlamaHF(HFSpelling):
    name = "llama"
    model_class = "LlamaForCausalLM"

    def write(self, config: ModelConfig) -> Settings:
        """To transformers, a Llama with a window is a Mistral."""
        if config.sliding_window is None:
            return {}
        return {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "sliding_window": config.sliding_window,
        }


class LlamaGGUF(GGUFSpelling):
    name = "llama"
    rope_freqs = True

    def parameter_layout(self, path: ParamPath, config: ModelConfig) -> Layout:
        """llama.cpp's RoPE turns neighbouring values of a head, and the model's its two halves."""
        heads = {"q_proj": config.heads, "k_proj": config.kv_heads}.get(path[-2])
        if heads is None:
            return Layout()
        halves = np.arange(heads * config.head_dim).reshape(heads, 2, -1)
        return Layout(rows=halves.swapaxes(1, 2).ravel())

    def is_70b(self, config: ModelConfig) -> bool:
        return config.layers == 80 and config.kv_heads < config.heads


LLAMA = Family("llama", LlamaHF(), LlamaGGUF())
