"""A model's config as GGUF metadata, in both directions."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np

from model import ModelConfig, RopeScaling
from model.families import FAMILIES
from model.families.fields import Fields
from model.rope import frequency_divisors
from scops.formats.config import find_family, read_sizes, write_sizes
from scops.formats.gguf.file import GGUFFile
from scops.formats.gguf.layout import EMBEDDING, HEAD, ROPE_FREQS
from scops.formats.parameters import StoredTensor

logger = logging.getLogger(__name__)

ARCHITECTURES = {name: family.gguf.name for name, family in FAMILIES.items()}
# Where families share a name, a file is read as the first of them.
GGUF_ARCHITECTURES = {family.gguf.name: family for family in reversed(FAMILIES.values())}
SIZES = {
    "max_length": "context_length",
    "width": "embedding_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "ffn_width": "feed_forward_length",
}
HEAD_DIM_KEYS = ("attention.value_length", "rope.dimension_count")


def config_from_gguf(file: GGUFFile) -> ModelConfig:
    """Raises ValueError for anything that the transformer would compute differently."""
    architecture = Fields(file.metadata).get("general.architecture", str)
    family = find_family(architecture, GGUF_ARCHITECTURES)
    fields = Fields(file.metadata, f"{architecture}.")
    sizes: dict[str, Any] = read_sizes(fields, SIZES)
    for key in HEAD_DIM_KEYS:
        if fields.size(key, sizes["head_dim"]) != sizes["head_dim"]:
            raise ValueError(f"{architecture}.{key} differs from the size of a key's head")
    if fields.get("expert_count", int, 0):
        raise ValueError("a mixture of experts is not supported")
    if 0 < (window := fields.get("attention.sliding_window", int, 0)) < sizes["max_length"]:
        raise ValueError(f"a sliding window (of {window} tokens) is not supported")
    if EMBEDDING not in file.tensors:
        raise ValueError(f"the tensor {EMBEDDING} is missing")

    config = ModelConfig(
        **sizes,
        vocab_size=file.tensors[EMBEDDING].shape[0],
        architecture=family.name,
        tied_embeddings=HEAD not in file.tensors,
        norm_eps=fields.get("attention.layer_norm_rms_epsilon", float),
        rope_theta=fields.above(1, "rope.freq_base", 10_000.0),
        rope_scaling=_read_scaling(fields, sizes["max_length"]),
    )
    if ROPE_FREQS in file.tensors:
        return _with_divisors(config, file.tensors[ROPE_FREQS])
    return config


def config_to_gguf(config: ModelConfig) -> dict[str, Any]:
    """An int is to be written as a uint32, and a float as a float32. See `rope_freqs` too."""
    spelling = config.family.gguf
    values = {
        **write_sizes(config, SIZES),
        **dict.fromkeys(HEAD_DIM_KEYS, config.head_dim),
        "vocab_size": config.vocab_size,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "rope.freq_base": float(config.rope_theta),
        **{f"rope.scaling.{key}": value for key, value in _write_scaling(config).items()},
    }
    metadata = {f"{spelling.name}.{key}": value for key, value in values.items()}
    return {"general.architecture": spelling.name} | metadata


def rope_freqs(config: ModelConfig) -> np.ndarray | None:
    """The tensor that stands for Llama 3's scaling, which has no metadata."""
    if config.rope_scaling is None or config.rope_scaling.type in ("linear", "yarn"):
        return None
    return frequency_divisors(config).astype(np.float32)


def _read_scaling(fields: Fields, max_length: int) -> RopeScaling | None:
    kind = fields.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"RoPE scaling {kind!r} is not supported; these are: linear, yarn")
    older_factor = fields.get("rope.scale_linear", float, 0.0)
    factor = fields.get("rope.scaling.factor", float, older_factor) or 1.0
    boost = fields.get("rope.scaling.attn_factor", float, 1.0)
    if kind != "yarn":
        if boost != 1:
            raise ValueError("rope.scaling.attn_factor is supported only with YaRN")
        return RopeScaling(kind, factor) if kind == "linear" and factor != 1 else None
    amplitude = fields.get("rope.scaling.yarn_attn_factor", float, None)
    return RopeScaling(
        kind,
        factor,
        fields.size("rope.scaling.original_context_length", max_length),
        beta_fast=fields.above(0, "rope.scaling.yarn_beta_fast", RopeScaling.beta_fast),
        beta_slow=fields.above(0, "rope.scaling.yarn_beta_slow", RopeScaling.beta_slow),
        attention_factor=amplitude if boost == 1 else boost * _yarn_amplitude(factor),
    )


def _write_scaling(config: ModelConfig) -> dict[str, Any]:
    scaling = config.rope_scaling
    if scaling is None:
        return {}
    if scaling.type not in ("linear", "yarn"):
        if not config.family.gguf.rope_freqs:
            raise ValueError(f"llama.cpp has no {scaling.type} RoPE for {config.architecture}")
        return {}
    values = {"type": scaling.type, "factor": float(scaling.factor)}
    if scaling.type == "linear":
        return values
    values["original_context_length"] = scaling.original_length
    if scaling.attention_factor:
        values["attn_factor"] = scaling.attention_factor / _yarn_amplitude(scaling.factor)
    betas = {"yarn_beta_fast": float(scaling.beta_fast), "yarn_beta_slow": float(scaling.beta_slow)}
    if (scaling.beta_fast, scaling.beta_slow) == (RopeScaling.beta_fast, RopeScaling.beta_slow):
        return values
    logger.warning(
        "Run llama.cpp with --yarn-beta-fast %g --yarn-beta-slow %g for this model.",
        *betas.values(),
    )
    return values | betas


def _yarn_amplitude(factor: float) -> float:
    """What llama.cpp multiplies by `attn_factor`."""
    return 1 + math.log(max(factor, 1)) / 10


def _with_divisors(config: ModelConfig, table: StoredTensor) -> ModelConfig:
    """Recovers Llama 3's settings where they give this table, since config.json holds no table."""
    pairs = config.rotary_dim // 2
    if config.rope_scaling or table.shape != (pairs,):
        raise ValueError(f"{ROPE_FREQS} should hold {pairs} values, and be the only RoPE scaling")
    divisors = table.dense()
    if not np.all((divisors > 0) & np.isfinite(divisors)):
        raise ValueError(f"{ROPE_FREQS} should hold positive numbers")
    for power in range(4, 21):
        scaling = RopeScaling("llama3", float(divisors.max()), original_length=2**power)
        guess = dataclasses.replace(config, rope_scaling=scaling)
        if np.allclose(frequency_divisors(guess), divisors, rtol=1e-5, atol=0):
            return guess
    scaling = RopeScaling("divisors", divisors=tuple(divisors.tolist()))
    return dataclasses.replace(config, rope_scaling=scaling)
