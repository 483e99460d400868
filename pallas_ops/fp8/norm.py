"""RMSNorm between fp8 matmuls: its result goes to the next, and its gradient to the one before."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_ops.formulas import MOST_INTERLEAVED, Normed, noted
from pallas_ops.fp8.casting import ScaledRows
from pallas_ops.norm import implementation_for, pallas, reference
from pallas_ops.precision import as_matrix


def rms_norm_for_fp8(
    x: jax.Array, gain: jax.Array, residual: jax.Array | None, *, eps: float, implementation: str
) -> tuple[jax.Array, jax.Array]:
    """The norm of `x + residual`, with its formula for the cast to fp8, and that sum.

    The sum is left to XLA, which folds it into the matmul that makes x.
    """
    total, gain = x if residual is None else x + residual, gain.astype(jnp.float32)
    if implementation_for(x, implementation) == "pallas":
        normed, passed = _norm(eps, residual is not None, total, gain)
        total = total if passed is None else passed
    else:
        normed = reference.rms_norm(total, gain, eps)
    if x.size <= MOST_INTERLEAVED * gain.size:  # A matvec would take the formula for one vector's.
        return normed, total
    return noted(normed, Normed(total, gain, eps)), total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _norm(
    eps: float, passes: bool, total: jax.Array, gain: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """A residual stream `passes` through, so that the kernel can add up its two gradients."""
    normed, _, _ = pallas.forward(eps, as_matrix(total), None, gain)
    return normed.reshape(total.shape), total if passes else None


def _forward(eps: float, passes: bool, total: jax.Array, gain: jax.Array) -> Any:
    return _norm(eps, passes, total, gain), (total, gain)


def _backward(eps: float, _: bool, saved: Any, cotangents: Any) -> tuple[jax.Array, jax.Array]:
    """The residual stream needs the gradient in 16 bits too."""
    total, gain = saved
    summed, d_normed, d_total = jax.tree.map(as_matrix, (total, *cotangents))
    dx, d_gain, [codes, scales] = pallas.backward(eps, summed, gain, d_normed, d_total, in_fp8=True)
    dx8 = ScaledRows(codes, scales.repeat(len(codes) // len(scales)))  # Some rows share one.
    return noted(dx.reshape(total.shape), dx8), d_gain


_norm.defvjp(_forward, _backward)
