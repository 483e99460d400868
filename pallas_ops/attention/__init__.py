"""Flash attention."""

import jax

from pallas_ops.attention import reference


def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    segment_ids: jax.Array | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """Attention over [batch, length, heads, dim]. A negative segment id marks padding, which gives zeros."""
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return reference.attention(q, k, v, segment_ids, causal=causal, scale=scale)
