"""Products that mean what their dtypes say."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MOST_PLAIN_ROWS = 512  # For fewer, splitting a float32 weight costs more than it saves.
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
LEAST_SCALE = 2.0**-100  # Its inverse must stay finite.
EXPONENT_BITS = 0x7F80_0000  # of a float32


def floats(x: jax.Array) -> jax.Array:
    """An op's result has its input's dtype, so integers would come back truncated."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"expected an array of floats, not of {x.dtype}")
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def fp8_scale(bound: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The power of two that brings values up to `bound` into `dtype`. Kernels can call it too.

    Zeros get the least scale. The card's cast makes an infinity finite, so the scale must hand that
    fault on.
    """
    bits = jax.lax.bitcast_convert_type(bound.astype(jnp.float32), jnp.int32)
    power = jax.lax.bitcast_convert_type(bits & EXPONENT_BITS, jnp.float32)
    scale = jnp.maximum(power * 2.0 ** (2 - jnp.finfo(dtype).maxexp), LEAST_SCALE)
    return jnp.where(power < jnp.inf, scale, jnp.nan)


def contract(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum that sums into float32 and never rounds float32 operands to TF32."""
    exact = jnp.float32 in (left.dtype, right.dtype)
    precision = "highest" if exact else None
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )


def dense_matmul(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`x @ weight.T` in `dtype`, or else in that of `x`. Sums are float32 inside the matmul."""
    precision = "highest" if x.dtype == jnp.float32 else None
    weight = weight.astype(x.dtype)
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype)


def float32_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` in true float32, for x [rows, inputs] and a float32 weight of few rows."""
    if x.dtype == jnp.bfloat16 and len(x) > MOST_PLAIN_ROWS:
        return _in_three_parts(x, weight)
    return contract("ri,oi->ro", x, weight)


@jax.custom_vjp
def _in_three_parts(x: jax.Array, weight: jax.Array) -> jax.Array:
    """A float32 is the sum of three bfloat16s, which the tensor cores multiply exactly.

    The gradients are bfloat16 products, as those of all other matrices are.
    """
    parts = []
    for _ in range(3):
        parts.append(jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7))
        weight = weight - parts[-1]
    products = dense_matmul(x, jnp.concatenate(parts), jnp.float32)
    high, middle, low = jnp.split(products, 3, axis=1)
    return high + (middle + low)


def _gradients(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    dy = dy.astype(x.dtype)
    return dense_matmul(dy, weight.T), contract("ro,ri->oi", dy, x)


_in_three_parts.defvjp(lambda *inputs: (_in_three_parts(*inputs), inputs), _gradients)
