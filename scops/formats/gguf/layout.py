"""GGUF's names for the parameters, and its order of the query and key rows."""

import jax
import numpy as np

from model import ModelConfig
from scops.formats.parameters import ParamPath

NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
ROPE_FREQS = "rope_freqs.weight"


def gguf_name(path: ParamPath) -> str:
    """`("layers_0", "mlp", "up_proj", "weight")` is `blk.0.ffn_up.weight`."""
    name = f"{NAMES[path[-2]]}.{path[-1]}"
    return f"{path[0].replace('layers_', 'blk.')}.{name}" if len(path) > 2 else name


def rows_to_gguf[Rows: (np.ndarray, jax.Array)](
    rows: Rows, path: ParamPath, config: ModelConfig
) -> Rows:
    """llama.cpp's Llama turns neighbouring values of a head, where the model pairs its two halves.

    Only whole rows move, so this serves for a dense matrix, for packed blocks and for an adapter's B.
    """
    return (
        _transpose_heads(rows, (2, config.head_dim // 2)) if _is_interleaved(path, config) else rows
    )


def rows_from_gguf[Rows: (np.ndarray, jax.Array)](
    rows: Rows, path: ParamPath, config: ModelConfig
) -> Rows:
    return (
        _transpose_heads(rows, (config.head_dim // 2, 2)) if _is_interleaved(path, config) else rows
    )


def _is_interleaved(path: ParamPath, config: ModelConfig) -> bool:
    return config.architecture in ("llama", "mistral") and path[-2] in ("q_proj", "k_proj")


def _transpose_heads[Rows: (np.ndarray, jax.Array)](rows: Rows, head: tuple[int, int]) -> Rows:
    return rows.reshape(-1, *head, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
