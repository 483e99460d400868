"""config.json, in both directions."""

import math
from typing import Any

from model import ModelConfig, RopeScaling
from model.config import ARCHITECTURES
from scops.formats.fields import Fields

SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
}
ROPE_FIELDS = {
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "attention_factor"),
}
ORIGINAL_LENGTH = "original_max_position_embeddings"


def config_from_hf(content: dict[str, Any]) -> ModelConfig:
    """Raises ValueError for anything that the transformer would compute differently."""
    fields = Fields(content)
    architecture = fields.get("model_type", str)
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"the architecture {architecture!r} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    sizes: dict[str, Any] = {ours: fields.size(theirs) for ours, theirs in SIZES.items()}
    max_length = fields.size("max_position_embeddings", 2048)
    rope = _rope_fields(fields)
    _refuse_other_models(fields, rope, max_length)
    return ModelConfig(
        **sizes,
        kv_heads=fields.size("num_key_value_heads", sizes["heads"]),
        head_dim=fields.size(
            "head_dim", 128 if architecture == "qwen3" else sizes["width"] // sizes["heads"]
        ),
        max_length=max_length,
        architecture=architecture,
        tied_embeddings=fields.get("tie_word_embeddings", bool, False),
        norm_eps=fields.get("rms_norm_eps", float, 1e-6),
        rope_theta=rope.above(1, "rope_theta", 10_000.0),
        rope_scaling=_read_scaling(rope, max_length),
    )


def config_to_hf(config: ModelConfig) -> dict[str, Any]:
    """RoPE is written twice, for transformers 4 and 5. Raises ValueError for a scaling that they cannot express."""
    scaling = _write_scaling(config.rope_scaling) if config.rope_scaling else None
    return {
        "architectures": [f"{config.architecture.capitalize()}ForCausalLM"],
        "model_type": config.architecture,
        **{theirs: getattr(config, ours) for ours, theirs in SIZES.items()},
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_length,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tied_embeddings,
        **({} if config.architecture == "llama" else {"sliding_window": None}),
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": {
            "rope_theta": config.rope_theta,
            **(scaling or {"rope_type": "default"}),
        },
    }


def _rope_fields(fields: Fields) -> Fields:
    """transformers 5 writes `rope_parameters`. The older `rope_scaling` wins: people add it to turn on YaRN."""
    shared = ("rope_theta", "partial_rotary_factor")
    rope = {key: fields.values.get(key) for key in shared} | fields.get("rope_parameters", dict, {})
    older = fields.get("rope_scaling", dict, {})
    return Fields({key: rope[key] for key in shared} | older if older else rope)


def _refuse_other_models(fields: Fields, rope: Fields, max_length: int) -> None:
    if quantization := fields.get("quantization_config", dict, {}):
        method = quantization.get("quant_method", "another tool")
        raise ValueError(
            f"weights quantized by {method} are not supported; use the original model or a GGUF"
        )
    if (activation := fields.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise ValueError(f"hidden_act {activation!r} is not supported; only silu is")
    architecture = fields.get("model_type", str)
    for key in ("mlp_bias",) if architecture == "qwen2" else ("mlp_bias", "attention_bias"):
        if fields.get(key, bool, False):
            raise ValueError(f"{key} is not supported in a {architecture} model")
    if rope.get("partial_rotary_factor", float, 1.0) != 1:
        raise ValueError("partial_rotary_factor is not supported: RoPE turns the whole head")
    window = _sliding_window(fields)
    if window and window < max_length:
        raise ValueError(
            f"a sliding window (of {window} tokens) is not supported; "
            f"with max_position_embeddings set to {window} the model never reaches it, and loads"
        )


def _sliding_window(fields: Fields) -> int | None:
    architecture = fields.get("model_type", str)
    window = fields.get("sliding_window", int, None) if "sliding_window" in fields.values else 4096
    if architecture in ("llama", "mistral"):
        return window if architecture == "mistral" else None
    sliding = fields.get("max_window_layers", int, 28) < fields.size("num_hidden_layers")
    if layer_types := fields.get("layer_types", list, []):
        sliding = any(kind != "full_attention" for kind in layer_types)
    return window if sliding and fields.get("use_sliding_window", bool, False) else None


def _read_scaling(rope: Fields, max_length: int) -> RopeScaling | None:
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind == "default":
        return None
    if kind not in ROPE_FIELDS:
        raise ValueError(
            f"RoPE scaling {kind!r} is not supported; these are: {', '.join(ROPE_FIELDS)}"
        )
    if kind == "linear":
        return RopeScaling(kind, rope.get("factor", float))
    original_length = rope.size(ORIGINAL_LENGTH, max_length)
    factor = (
        rope.get("factor", float, max_length / original_length)
        if kind == "yarn"
        else rope.get("factor", float)
    )
    options: dict[str, Any] = {
        key: rope.above(0, key) for key in ROPE_FIELDS[kind] if rope.values.get(key)
    }
    if kind == "yarn":
        if not rope.get("truncate", bool, True):
            raise ValueError("YaRN with truncate set to false is not supported")
        above, below = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
        if above > 0 and below > 0 and factor > 1:
            options.setdefault(
                "attention_factor",
                (10 + above * math.log(factor)) / (10 + below * math.log(factor)),
            )
    return RopeScaling(kind, factor, original_length, **options)


def _write_scaling(scaling: RopeScaling) -> dict[str, Any]:
    if scaling.type not in ROPE_FIELDS:
        raise ValueError(
            "config.json cannot hold this model's table of RoPE frequencies; export it as a GGUF"
        )
    content = {"rope_type": scaling.type, "factor": scaling.factor}
    if scaling.type != "linear":
        content[ORIGINAL_LENGTH] = scaling.original_length
    return content | {
        key: value
        for key in ROPE_FIELDS[scaling.type]
        if (value := getattr(scaling, key)) is not None
    }
