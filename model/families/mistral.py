"""Mistral: a Llama that may have a sliding window. Its GGUF is a Llama's."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from model.families.family import Family, HFSpelling, Settings
from model.families.fields import Fields
from model.families.llama import LlamaGGUF

if TYPE_CHECKING:
    from model.config import ModelConfig


class MistralHF(HFSpelling):
    name = "mistral"
    model_class = "MistralForCausalLM"
    defaults: ClassVar = {"sliding_window": 4096}

    def read(self, fields: Fields, layers: int) -> Settings:
        return {"sliding_window": fields.get("sliding_window", int, None)}

    def write(self, config: ModelConfig) -> Settings:
        return {"sliding_window": config.sliding_window}


MISTRAL = Family("mistral", MistralHF(), LlamaGGUF())
