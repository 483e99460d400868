"""Rounding matrices to fp8.

Each has one scale: a power of two, from its largest value as it is now, or a bound on that. So
nothing is clipped, no state is kept, and only values that underflow depend on what else is in the
batch. `chosen` says what casts: pallas or xla.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from pallas_ops.formulas import Normed, evaluate, note_of
from pallas_ops.fp8 import pallas
from pallas_ops.fused.pallas import unchanged
from pallas_ops.norm.reference import inverse_rms
from pallas_ops.precision import E4M3, E5M2, as_matrix, fp8_scale
from pallas_ops.quantized import QuantizedWeight


class Scaled(NamedTuple):
    """A matrix as `codes * scale`."""

    codes: jax.Array
    scale: jax.Array

    @classmethod
    def of(cls, x: jax.Array, dtype: DTypeLike, bound: jax.Array | None = None) -> Scaled:
        """A `bound` on the magnitudes saves the pass that finds the largest."""
        scale = fp8_scale(jnp.abs(x).max() if bound is None else bound, dtype)
        return cls(_row_major((x * (1 / scale).astype(x.dtype)).astype(dtype)), scale)

    def transposed(self) -> Scaled:
        """The tensor cores read fp8 only along the axis that they sum, so this is a real copy."""
        return Scaled(_row_major(self.codes.T), self.scale)

    def widened(self) -> jax.Array:
        return self.codes.astype(jnp.bfloat16) * self.scale.astype(jnp.bfloat16)


class Operand(NamedTuple):
    """Activations or their gradients. The weights' gradients read the transpose."""

    plain: Scaled
    transposed: Scaled


class ScaledRows(NamedTuple):
    """A gradient whose rows have their own scales, which a kernel can find as it writes them."""

    codes: jax.Array
    scales: jax.Array

    @classmethod
    def of(cls, gradient: jax.Array) -> ScaledRows:
        scales = fp8_scale(jnp.abs(gradient).max(axis=1), E5M2)
        return cls((gradient / scales[:, None]).astype(E5M2), scales)


def scaled_weight(weight: jax.Array | QuantizedWeight, before: Scaled) -> Scaled:
    if not isinstance(weight, QuantizedWeight):
        return Scaled.of(weight.astype(jnp.bfloat16), E4M3)  # as FSDP gathers it
    packed, _ = lax.optimization_barrier((weight, before))  # as in `quantized.expand`
    return Scaled.of(packed.dequantize(), E4M3, packed.bound())


def cast(
    chosen: str,
    dtype: DTypeLike,
    bounds: Sequence[jax.Array],
    function: Callable[..., Sequence[jax.Array]],
    *arrays: jax.Array,
) -> list[Operand]:
    """Each of `function(*arrays)`, which is elementwise, within its bound."""
    if chosen == "xla" or any(size % pallas.SIDE for size in arrays[0].shape):
        results = zip(function(*arrays), bounds, strict=True)
        scaled = [Scaled.of(result, dtype, bound) for result, bound in results]
        return [Operand(one, one.transposed()) for one in scaled]
    scales = jnp.stack([fp8_scale(bound, dtype) for bound in bounds])
    codes = pallas.cast(function, arrays, 1 / scales, dtype)
    return [
        Operand(*(Scaled(own, scale) for own in both))
        for both, scale in zip(codes, scales, strict=True)
    ]


def operand(chosen: str, x: jax.Array, dtype: DTypeLike) -> Operand:
    return cast(chosen, dtype, [jnp.abs(x).max()], unchanged, as_matrix(x))[0]


def gradient_operand(chosen: str, dy: jax.Array) -> Operand:
    """The op that made dy may have handed it over in fp8, in a note."""
    match note_of(dy):
        case Operand() as made:
            return made
        case ScaledRows(codes, scales):
            bound = scales.max() * float(jnp.finfo(E5M2).max)
            return cast(chosen, E5M2, [bound], _widened, codes, scales[:, None])[0]
    return operand(chosen, dy, E5M2)


def normed_operand(chosen: str, norm: Normed) -> Operand:
    """One pass finds each row's root mean square and its largest result. The cast does the rest."""
    x, gain = evaluate(norm.x).reshape(-1, norm.gain.size), norm.gain[None]
    inverse = inverse_rms(x, norm.eps)
    largest = (jnp.abs(x * gain).max(axis=1, keepdims=True) * inverse).max()
    return cast(chosen, E4M3, [largest], _normed, x, inverse, gain)[0]


def _normed(x: jax.Array, inverse: jax.Array, gain: jax.Array) -> list[jax.Array]:
    return [(x * inverse * gain).astype(x.dtype)]


def _widened(codes: jax.Array, scales: jax.Array) -> list[jax.Array]:
    """The scales are powers of two, so only what underflows is rounded again."""
    return [(codes.astype(jnp.float32) * scales).astype(jnp.bfloat16)]


def _row_major(codes: jax.Array) -> jax.Array:
    """With both layouts fixed, XLA writes a matrix and its transpose in one pass."""
    return with_layout_constraint(codes, Layout(major_to_minor=(0, 1)))
