"""Attention in plain JAX, a block of queries at a time, so that memory stays linear in length."""

import jax
import jax.numpy as jnp

from pallas_ops.precision import contract

QUERY_BLOCK = 512


def attend(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, scale: float) -> jax.Array:
    """Attention of q [batch, queries, heads, dim] over k and v [batch, KV heads, keys, dim].

    `visible` is [batch or 1, queries, keys]. A query that sees no key gives zeros.
    """
    batch, queries, _, dim = q.shape
    grouped = q.reshape(batch, queries, k.shape[1], -1, dim)
    scores = contract("bqhgd,bhkd->bhgqk", grouped, k) * scale
    weights = jax.nn.softmax(scores, where=visible[:, None, None])
    return (
        contract("bhgqk,bhkd->bqhgd", weights.astype(v.dtype), v).astype(q.dtype).reshape(q.shape)
    )


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    *,
    causal: bool,
    scale: float,
    window: int | None = None,
) -> jax.Array:
    length, key_positions = q.shape[1], jnp.arange(k.shape[1])
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    segment_ids = None if segment_ids is None else jnp.asarray(segment_ids)

    def block(positions: jax.Array) -> jax.Array:
        visible = jnp.ones((1, positions.size, key_positions.size), bool)
        if causal:
            visible &= key_positions <= positions[:, None]
        if window:
            visible &= key_positions > positions[:, None] - window
        if segment_ids is not None:
            visible &= segment_ids[:, positions, None] == segment_ids[:, None]
        return attend(q[:, positions], k, v, visible, scale)

    if length <= QUERY_BLOCK:
        return block(jnp.arange(length))
    # The last block repeats the final query, and its surplus is cut off.
    blocks = jnp.minimum(jnp.arange(length + -length % QUERY_BLOCK), length - 1).reshape(
        -1, QUERY_BLOCK
    )
    outputs = jax.lax.map(jax.checkpoint(block), blocks)
    return outputs.swapaxes(0, 1).reshape(q.shape[0], -1, *q.shape[2:])[:, :length]
