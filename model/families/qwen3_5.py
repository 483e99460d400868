"""Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet, then one of gated attention."""

from model.families.family import Family

QWEN3_5 = Family(
    "qwen3_5",
    qk_norm=True,
    gated_attention=True,
    mixers=("delta_rule", "delta_rule", "delta_rule", "attention"),
)
