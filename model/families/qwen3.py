"""Qwen3: a Qwen2 with norms on Q and K in place of the biases."""

from typing import ClassVar

from model.families.family import Family, GGUFSpelling
from model.families.qwen2 import Qwen2HF


class Qwen3HF(Qwen2HF):
    name = "qwen3"
    model_class = "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2HF.defaults | {"head_dim": 128}


class Qwen3GGUF(GGUFSpelling):
    name = "qwen3"


QWEN3 = Family("qwen3", Qwen3HF(), Qwen3GGUF(), qk_norm=True)
