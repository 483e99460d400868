"""Attention of one new token over a KV cache."""

import jax
import jax.numpy as jnp

from pallas_ops.attention.reference import attend


def cache_attention(
    q: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array, *, implementation: str = "auto"
) -> jax.Array:
    """q [batch, heads, dim] over the first `lengths` slots of keys and values [batch, KV heads, capacity, dim]."""
    visible = jnp.arange(keys.shape[2]) < lengths[:, None, None]
    return attend(q[:, None], keys, values, visible, q.shape[-1] ** -0.5)[:, 0]
