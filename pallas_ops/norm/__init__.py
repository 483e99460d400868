"""RMSNorm, fused with the residual add."""

from typing import overload

import jax
import jax.numpy as jnp

from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.formulas import (
    Formula,
    Normed,
    aside,
    expanded,
    is_one_vector,
    is_pending,
    noted,
)
from pallas_ops.norm import pallas, reference
from pallas_ops.precision import floats


@overload
def rms_norm(
    x: jax.Array,
    gain: jax.Array,
    *,
    residual: None = None,
    eps: float = ...,
    implementation: str = ...,
) -> jax.Array: ...
@overload
def rms_norm(
    x: jax.Array,
    gain: jax.Array,
    *,
    residual: jax.Array,
    eps: float = ...,
    implementation: str = ...,
) -> tuple[jax.Array, jax.Array]: ...
def rms_norm(
    x: jax.Array,
    gain: jax.Array,
    *,
    residual: jax.Array | None = None,
    eps: float = 1e-6,
    implementation: str = "auto",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """x over its root mean square on the last axis, times `gain`, computed in float32.

    With a residual, returns the norm of `x + residual` and that sum. `implementation` is auto,
    pallas or xla.
    """
    if gain.shape != x.shape[-1:] or not x.size:
        raise ValueError(f"gain {gain.shape} must match the last axis of a non-empty x {x.shape}")
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        raise ValueError(
            f"residual {residual.dtype}{residual.shape} must match x {x.dtype}{x.shape}"
        )

    x = floats(x)
    if implementation_for(x, implementation) == "pallas":
        normed, total, copy = pallas.rms_norm(x, residual, gain, float(eps))
        normed = noted(normed, copy) if copy else normed
    else:
        total = None if residual is None else x + residual
        normed = reference.rms_norm(x if total is None else total, gain, eps)
    if is_one_vector(x):  # Neither result may need the kernel, if a matvec takes the formula.
        summed = expanded(x) if residual is None else Formula(jnp.add, (expanded(x), residual))
        total = None if residual is None else aside(x + residual)
        if total is not None and is_pending(x):
            summed = total
        normed = noted(normed, Normed(summed, gain.astype(jnp.float32), float(eps)))
    return normed if total is None else (normed, total)


def implementation_for(x: jax.Array, requested: str) -> str:
    obstacle = dtype_obstacle(x.dtype) or pallas.width_obstacle(x.shape[-1])
    return choose("norm", requested, {"pallas": obstacle})
