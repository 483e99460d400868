"""Quantize matrices to GGML's block types, on the default device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from model import ModelConfig
from model.families.layout import ParamPath
from pallas_ops import QuantizedWeight
from pallas_ops.quantized.kinds import KINDS
from pallas_ops.weights import Weight
from scops.errors import UserError
from scops.formats.placement import sent
from scops.formats.quantize.blocks import ENCODERS
from scops.formats.quantize.mix import MIXES, kind_in_mix
from scops.formats.quantize.search import FLOAT16_MAX, Chunk

__all__ = [
    "ENCODERS",
    "MIXES",
    "kind_in_mix",
    "quantize_matrix",
    "quantize_params",
    "quantize_weight",
]

# All matrices go through in chunks of one size, so each type compiles once and needs little memory.
CPU_CHUNK = 2**16  # weights, few enough to stay in the cache throughout the search
GPU_CHUNK = 2**23


def quantize_params(
    params: dict[str, Any],
    config: ModelConfig,
    mix: str,
    place: Callable[[Any], Any] = jax.device_put,
) -> dict[str, Any]:
    """Quantize each dense matrix, and `place` it. NumPy arrays visit the device one at a time."""
    quantized = {
        path: place(quantize_weight(path, weight, config, mix))
        for path, weight in flatten_dict(params).items()
    }
    return unflatten_dict(quantized)


def quantize_weight(
    path: ParamPath, weight: Weight | np.ndarray, config: ModelConfig, mix: str
) -> Weight | np.ndarray:
    """Packed, in its type in the mix. What the mix leaves dense is returned as it is."""
    if isinstance(weight, QuantizedWeight):
        return weight
    kind = kind_in_mix(mix, path, weight.shape[-1], config) if weight.ndim > 1 else "F32"
    if kind not in ENCODERS:
        return weight
    blocks = quantize_matrix(sent(weight), kind, "/".join(path))
    return QuantizedWeight.from_ggml(sent(blocks.reshape(-1, blocks.shape[-1])), kind, weight.shape)


def quantize_matrix(
    matrix: jax.Array | np.ndarray,
    kind: str,
    name: str = "the matrix",
    change: jax.Array | None = None,
) -> np.ndarray:
    """The matrix, or stack of them, as GGML stores it: uint8 [..., rows, bytes of a row].

    If it is a quantized matrix plus something small, pass that as `change`, and the rounding will
    not undo it.
    """
    if kind not in ENCODERS:
        raise UserError(f"cannot quantize {name} to {kind}; choose from {', '.join(ENCODERS)}")
    block_size = KINDS[kind].block_weights
    if matrix.shape[-1] % block_size:
        raise ValueError(
            f"{kind} needs rows of a multiple of {block_size} weights, and {name} is {matrix.shape}"
        )
    matrix = jnp.asarray(matrix)
    total = matrix.size // block_size
    step = (CPU_CHUNK if jax.default_backend() == "cpu" else GPU_CHUNK) // block_size

    # The last chunk overlaps the one before it. All are started before the first is awaited.
    starts = [max(min(start, total - step), 0) for start in range(0, total, step)]
    chunks = [_encode(_chunk(matrix, change, start, (step, block_size)), kind) for start in starts]
    blocks = np.empty((total, KINDS[kind].block_bytes), np.uint8)
    for start, (encoded, in_range) in zip(starts, jax.device_get(chunks), strict=True):
        if not in_range:
            raise UserError(
                f"cannot quantize {name}: it holds NaN, infinity or a value past {FLOAT16_MAX:,.0f}"
            )
        blocks[start : start + step] = encoded[:total]
    return blocks.reshape(*matrix.shape[:-1], -1)


@partial(jax.jit, static_argnames="shape")
def _chunk(
    matrix: jax.Array, change: jax.Array | None, start: int, shape: tuple[int, int]
) -> Chunk:
    def cut(values: jax.Array) -> jax.Array:
        blocks = values.reshape(-1, shape[1])
        blocks = jnp.pad(blocks, ((0, max(shape[0] - len(blocks), 0)), (0, 0)))
        return jax.lax.dynamic_slice_in_dim(blocks, start, shape[0]).astype(jnp.float32)

    return Chunk(cut(matrix), None if change is None else cut(change), jax.random.key(start))


@partial(jax.jit, static_argnames="kind")
def _encode(chunk: Chunk, kind: str) -> tuple[jax.Array, jax.Array]:
    blocks = ENCODERS[kind](chunk, KINDS[kind])
    return KINDS[kind].pack(blocks), (jnp.abs(chunk.weights) <= FLOAT16_MAX).all()
