"""The output projection and the cross-entropy, as one op."""

import jax
import jax.numpy as jnp

from pallas_ops.precision import contract
from pallas_ops.quantized import QuantizedWeight


def linear_cross_entropy(
    x: jax.Array,
    head: jax.Array | QuantizedWeight,
    targets: jax.Array,
    mask: jax.Array,
    *,
    implementation: str = "auto",
) -> jax.Array:
    """The sum of -log softmax(x @ head.T)[targets] over the positions where `mask` is set, in float32."""
    weight = head.dequantize(x.dtype) if isinstance(head, QuantizedWeight) else head.astype(x.dtype)
    logits = contract("...i,oi->...o", x, weight)
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jnp.where(mask, jax.nn.logsumexp(logits, axis=-1) - chosen, 0).sum()
