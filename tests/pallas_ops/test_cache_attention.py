import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import cache_attention
from pallas_ops.cache_attention import pallas


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "capacity", "dim", "dtype", "blocks_wanted"),
    [
        ((1, 129, 0), 7, 1, 256, 64, jnp.bfloat16, 128),
        ((630,), 4, 2, 640, 128, jnp.float16, 4),
        ((321, 64), 6, 1, 384, 256, jnp.bfloat16, 4),
    ],
)
def test_only_the_filled_slots_count(
    backend, monkeypatch, lengths, heads, kv_heads, capacity, dim, dtype, blocks_wanted
):
    monkeypatch.setattr(pallas, "BLOCKS_WANTED", blocks_wanted)
    rng = np.random.default_rng(0)
    q = rng.normal(size=(len(lengths), heads, dim)).astype(dtype)
    keys, values = rng.normal(size=(2, len(lengths), kv_heads, capacity, dim)).astype(dtype)

    def float64():
        out = np.zeros(q.shape)
        for row, head in np.ndindex(q.shape[:2]):
            k, v = (
                cache[row, head * kv_heads // heads, : lengths[row]].astype(np.float64)
                for cache in (keys, values)
            )
            weights = np.exp(k @ q[row, head].astype(np.float64) / dim**0.5)
            out[row, head] = weights / weights.sum() @ v
        return out

    attend = functools.partial(cache_attention, implementation=backend.implementation)
    backend.check(
        attend,
        (q, keys, values, np.int32(lengths)),
        float64,
        4e-3 if dtype == jnp.bfloat16 else 5e-4,
    )
