"""Qwen2 and Qwen2.5."""

from __future__ import annotations

from typing import TYPE_CHECKING

from model.families.family import Family, GGUFSpelling, HFSpelling, Settings
from model.families.fields import Fields
from model.families.patterns import read_layer_types, read_window, write_layer_types

if TYPE_CHECKING:
    from model.config import ModelConfig


def _read(fields: Fields, layers: int) -> Settings:
    first_windowed = fields.get("max_window_layers", int, 28)
    mixers = read_layer_types(fields, layers, ("attention", "window")) or [
        "attention" if layer < first_windowed else "window" for layer in range(layers)
    ]
    return read_window(fields, mixers) if fields.get("use_sliding_window", bool, False) else {}


def _write(config: ModelConfig) -> Settings:
    return {
        "use_sliding_window": config.sliding_window is not None,
        "sliding_window": config.sliding_window,
        "layer_types": write_layer_types(config),
    }


QWEN2 = Family(
    "qwen2",
    HFSpelling(
        "qwen2", _read, _write, model_class="Qwen2ForCausalLM", defaults={"sliding_window": 4096}
    ),
    GGUFSpelling("qwen2", is_70b=lambda config: config.layers == 80),
    qkv_bias=True,
)
