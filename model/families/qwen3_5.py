"""Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet, then one of gated attention."""

from model.families.family import Family, GGUFSpelling, HFSpelling


class Qwen35HF(HFSpelling):
    name = "qwen3_5_text"


class Qwen35GGUF(GGUFSpelling):
    name = "qwen35"


QWEN3_5 = Family(
    "qwen3_5",
    Qwen35HF(),
    Qwen35GGUF(),
    qk_norm=True,
    gated_attention=True,
    mixers=("delta_rule", "delta_rule", "delta_rule", "attention"),
)
