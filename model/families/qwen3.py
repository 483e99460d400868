"""Qwen3: a Qwen2 with norms on Q and K in place of the biases."""

from model.families.family import Family, GGUFSpelling, HFSpelling
from model.families.qwen2 import QWEN2

QWEN3 = Family(
    "qwen3",
    HFSpelling(
        "qwen3",
        QWEN2.hf.read,
        QWEN2.hf.write,
        model_class="Qwen3ForCausalLM",
        defaults={"head_dim": 128, "sliding_window": 4096},
    ),
    GGUFSpelling("qwen3"),
    qk_norm=True,
)
