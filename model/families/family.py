"""What a family of models is: the traits of its layers, and how each format spells it.

`scops.formats` reads and writes what all families share. A spelling holds only what differs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from model.families.fields import Fields
from model.families.layout import Layout

if TYPE_CHECKING:
    from model.config import ModelConfig

ParamPath = tuple[str, ...]
Settings = dict[str, Any]


class Spelling:
    """A family in one format."""

    name: str  # config.json's `model_type`, or a GGUF's `general.architecture`

    def read(self, fields: Fields, layers: int) -> Settings:
        """The family's own fields of a `ModelConfig`, from the file's settings."""
        return {}

    def write(self, config: ModelConfig) -> Settings:
        """The settings that `read` reads."""
        return {}

    def parameter_layout(self, path: ParamPath, config: ModelConfig) -> Layout:
        return Layout()

    def layout(self, path: ParamPath, config: ModelConfig) -> Layout:
        """Of a parameter, or of an adapter's factor: B has its matrix's rows, and A its columns."""
        if path[-1] not in ("a", "b"):
            return self.parameter_layout(path, config)
        matrix = self.parameter_layout((*path[:-1], "weight"), config)
        return Layout(columns=matrix.columns) if path[-1] == "a" else Layout(rows=matrix.rows)


class HFSpelling(Spelling):
    model_class: str
    multimodal_name: str | None = None  # of a config that holds this one as `text_config`
    defaults: ClassVar[Mapping[str, Any]] = {}  # what transformers takes for an absent key
    unused: tuple[str, ...] = ()  # prefixes of the tensors that are no part of the text model


class GGUFSpelling(Spelling):
    # All that llama.cpp computes in these modules. The gguf package also knows other models' names
    # there, and would give a new `mlp/gate` that of a router.
    members: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"),
        "mlp": ("gate_proj", "up_proj", "down_proj"),
    }
    # The last parts of paths that the gguf package knows under another spelling.
    renamed: ClassVar[Mapping[str, str]] = {}
    # Tensors that a converter may write in place of several, whose rows they hold in turn.
    joined: ClassVar[Mapping[str, tuple[str, ...]]] = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
    rope_freqs: bool = False  # llama.cpp reads a table that divides RoPE's frequencies.

    def is_70b(self, config: ModelConfig) -> bool:
        """llama.cpp tells this size from the depth, and quantizes it differently."""
        return False


@dataclass(frozen=True)
class Family:
    name: str  # a config's `architecture`
    hf: HFSpelling
    gguf: GGUFSpelling
    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    partial_rope: bool = False  # Other tools can turn only a part of each head.
    mixers: tuple[str, ...] = ("attention",)  # for a config that names none
