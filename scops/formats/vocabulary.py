"""Changing how many rows the embedding and the head have."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pallas_ops import QuantizedWeight
from pallas_ops.weights import Weight
from scops.formats.parameters import place


def resized(params: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    """The parameters for a vocabulary of this size. New rows are zero; packed ones stay packed."""
    return params | {
        name: params[name] | {"weight": _with_rows(params[name]["weight"], vocab_size)}
        for name in ("embed_tokens", "lm_head")
        if name in params and params[name]["weight"].shape[0] != vocab_size
    }


def on_host(weight: Weight) -> Any:
    """The whole weight as NumPy arrays, even if other processes hold shards of it."""
    if mesh := _mesh(weight):
        weight = jax.device_put(weight, NamedSharding(mesh, PartitionSpec()))
    return jax.device_get(weight)


def _with_rows(weight: Weight, count: int) -> Weight:
    def fit(rows: np.ndarray) -> np.ndarray:
        return np.pad(rows[:count], ((0, max(count - len(rows), 0)), (0, 0)))

    whole = on_host(weight)
    if isinstance(whole, QuantizedWeight):  # A block of zero bytes has a scale of zero.
        whole = QuantizedWeight.from_ggml(fit(whole.to_ggml()), whole.kind, (count, whole.shape[1]))
    else:
        whole = fit(whole)
    return place(whole, None, _mesh(weight))


def _mesh(weight: Weight) -> Any:
    sharding = getattr(jax.tree.leaves(weight)[0], "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) else None
