"""Attention of one new token over a KV cache."""

import jax
import jax.numpy as jnp

from pallas_ops.attention import head_size_obstacle
from pallas_ops.attention.reference import attend
from pallas_ops.attention.schedule import BLOCK, ROWS
from pallas_ops.cache_attention import pallas
from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.precision import floats


def cache_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    *,
    implementation: str = "auto",
) -> jax.Array:
    """q [batch, heads, dim] over keys and values [batch, KV heads, capacity, dim].

    A row sees its first `lengths` slots. The others may hold any finite values. A length of 0 gives
    zeros. `implementation` is auto, pallas or xla.
    """
    batch, kv_heads, capacity, dim = keys.shape
    if (
        keys.shape != values.shape
        or q.shape[::2] != (batch, dim)
        or q.shape[1] % kv_heads
        or lengths.shape != (batch,)
    ):
        raise ValueError(
            f"q {q.shape}, keys {keys.shape}, values {values.shape} and lengths {lengths.shape} "
            "do not fit"
        )
    if not floats(q).dtype == keys.dtype == values.dtype:
        raise ValueError(
            "q, keys and values must have one dtype, "
            f"not {q.dtype}, {keys.dtype} and {values.dtype}"
        )
    obstacle = dtype_obstacle(q.dtype) or head_size_obstacle(dim)
    if capacity % BLOCK or q.shape[1] > ROWS * kv_heads:
        obstacle = f"needs a capacity in multiples of {BLOCK} and at most {ROWS} heads to a KV head"
    if choose("cache attention", implementation, {"pallas": obstacle}) == "pallas":
        return pallas.cache_attention(q, keys, values, lengths)
    visible = jnp.arange(capacity) < lengths[:, None, None]
    return attend(q[:, None], keys, values, visible, dim**-0.5)[:, 0]
