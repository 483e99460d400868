"""Mistral: a Llama that may have a sliding window. Its GGUF is a Llama's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from model.families.family import Family, HFSpelling, Settings
from model.families.fields import Fields
from model.families.llama import LLAMA
from model.families.patterns import read_layer_types, read_window, write_layer_types

if TYPE_CHECKING:
    from model.config import ModelConfig


def _read(fields: Fields, layers: int) -> Settings:
    mixers = read_layer_types(fields, layers, ("attention", "window"))
    return read_window(fields, mixers or ["window"])


def _write(config: ModelConfig) -> Settings:
    """With `layer_types`, transformers takes it for a Ministral, whose layers may differ."""
    listed = {"layer_types": write_layer_types(config)} if len(set(config.pattern)) > 1 else {}
    return {"sliding_window": config.sliding_window, **listed}


MISTRAL = Family(
    "mistral",
    HFSpelling(
        "mistral",
        _read,
        _write,
        model_class="MistralForCausalLM",
        defaults={"sliding_window": 4096},
    ),
    LLAMA.gguf,
)
