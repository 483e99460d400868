"""Matmuls in fp8, for both passes of training. cuBLAS multiplies.

Inputs and weights are e4m3, and gradients e5m2. Each matrix has one scale: a power of two, from
its largest value as it is now, or a bound on that. So nothing is clipped, no state is kept, and
only values that underflow depend on what else is in the batch.

A norm, an MLP's gate and its gradient are computed inside the cast, and never written in 16 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from pallas_ops.dispatch import UnsupportedError, choose, device_obstacle
from pallas_ops.formulas import Normed, evaluate, formula_of
from pallas_ops.fp8 import pallas
from pallas_ops.fused import Gating
from pallas_ops.fused.pallas import unchanged
from pallas_ops.norm.reference import inverse_rms
from pallas_ops.quantized import QuantizedWeight, is_packed

if TYPE_CHECKING:
    from pallas_ops.weights import Weight

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
LEAST_SIDE = 64  # A narrower matrix, such as a delta rule's decay, would lose bits for no gain.
LEAST_EXPONENT = -100  # of a scale, whose inverse must stay finite
SAVED = "fp8"  # What the backward pass reads has this name under `jax.checkpoint`.

type Weights = tuple[Weight, ...]


class Scaled(NamedTuple):
    """A matrix as `codes * scale`."""

    codes: jax.Array
    scale: jax.Array

    @classmethod
    def of(cls, x: jax.Array, dtype: DTypeLike, bound: jax.Array | None = None) -> Scaled:
        """A `bound` on the magnitudes saves the pass that finds the largest."""
        scale = _scale_for(jnp.abs(x).max() if bound is None else bound, dtype)
        return cls(_row_major((x * (1 / scale).astype(x.dtype)).astype(dtype)), scale)

    def transposed(self) -> Scaled:
        """The tensor cores read fp8 only along the axis that they sum, so this is a real copy."""
        return Scaled(_row_major(self.codes.T), self.scale)

    def bound(self) -> jax.Array:
        return jnp.ldexp(self.scale, jnp.finfo(self.codes.dtype).maxexp - 1)

    def widened(self) -> jax.Array:
        return self.codes.astype(jnp.bfloat16) * self.scale.astype(jnp.bfloat16)


class Operand(NamedTuple):
    """Activations or their gradients. The weights' gradients read the transpose."""

    plain: Scaled
    transposed: Scaled


def matmuls(
    x: jax.Array,
    weights: Sequence[Weight],
    *,
    dtype: DTypeLike | None = None,
    implementation: str = "auto",
) -> list[jax.Array]:
    """`x @ weight.T` for each weight. They share the cast of x."""
    products = _matmuls(_caster(weights, implementation), *_inputs(x, dtype), tuple(weights))
    return [product.reshape(*x.shape[:-1], -1) for product in products]


def gated_mlp(
    gating: Gating, x: jax.Array, weights: Sequence[Weight], *, implementation: str = "auto"
) -> jax.Array:
    """`down(gating(gate(x), up(x)))` of these three."""
    y = _mlp(_caster(weights, implementation), gating, *_inputs(x), tuple(weights))
    return y.reshape(*x.shape[:-1], -1)


def obstacle() -> str | None:
    """A CPU rounds as a card does, which serves to try it. An older card would only be slower."""
    return None if jax.default_backend() == "cpu" else device_obstacle("fp8")


def is_wide(weight: Weight) -> bool:
    return min(weight.shape) >= LEAST_SIDE


def _caster(weights: Sequence[Weight], implementation: str) -> str:
    """For packed weights nothing reads the transposes, and XLA leaves those out."""
    if all(map(is_packed, weights)) or implementation not in ("auto", "pallas"):
        return "xla"
    return choose("fp8 cast", implementation, {"pallas": None})


def _scale_for(bound: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The card's cast makes an infinity finite, so the scale must hand the fault on."""
    _, exponent = jnp.frexp(bound.astype(jnp.float32))
    exponent = jnp.maximum(exponent - (jnp.finfo(dtype).maxexp - 1), LEAST_EXPONENT)
    return jnp.where(jnp.isfinite(bound), jnp.ldexp(jnp.float32(1), exponent), jnp.nan)


def _inputs(x: jax.Array, dtype: DTypeLike | None = None) -> tuple[jax.Array, Normed | None]:
    """x as a matrix, and the norm that it came from."""
    if other := {x.dtype.name, jnp.dtype(dtype or x.dtype).name} - {"bfloat16"}:
        raise ValueError(f"fp8 matmuls take and give bfloat16, not {min(other)}")
    if reason := obstacle():
        raise UnsupportedError(f"fp8 {reason}")
    formula = formula_of(x)
    return x.reshape(-1, x.shape[-1]), formula if isinstance(formula, Normed) else None


def _row_major(codes: jax.Array) -> jax.Array:
    """With both layouts fixed, XLA writes a matrix and its transpose in one pass."""
    return with_layout_constraint(codes, Layout(major_to_minor=(0, 1)))


def _product(left: Scaled, right: Scaled, precision: str | None = None) -> jax.Array:
    """`left @ right.T`. XLA knows this form, and never makes the widened matrices.

    By default the tensor cores keep fewer bits of a sum than float32 has. `highest` keeps them, for
    the long sums over a batch's tokens.
    """
    # Without the barrier XLA would drop the casts, or join products into one of 16 bits.
    left, right = lax.optimization_barrier((left, right))
    return jnp.einsum("ri,oi->ro", left.widened(), right.widened(), precision=precision)


def _scaled(weight: Weight, before: Scaled) -> Scaled:
    if not isinstance(weight, QuantizedWeight):
        return Scaled.of(weight.astype(jnp.bfloat16), E4M3)  # as FSDP gathers it
    packed, _ = lax.optimization_barrier((weight, before))  # as in `quantized.expand`
    return Scaled.of(packed.dequantize(), E4M3, packed.bound())


def _cast(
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
    scales = jnp.stack([_scale_for(bound, dtype) for bound in bounds])
    codes = pallas.cast(function, arrays, 1 / scales, dtype)
    return [
        Operand(*(Scaled(own, scale) for own in both))
        for both, scale in zip(codes, scales, strict=True)
    ]


def _operand(chosen: str, x: jax.Array, dtype: DTypeLike) -> Operand:
    return _cast(chosen, dtype, [jnp.abs(x).max()], unchanged, x)[0]


def _normed_operand(chosen: str, norm: Normed) -> Operand:
    """One pass finds each row's root mean square and its largest result. The cast does the rest."""
    x, gain = evaluate(norm.x).reshape(-1, norm.gain.size), norm.gain[None]
    inverse = inverse_rms(x, norm.eps)
    largest = (jnp.abs(x * gain).max(axis=1, keepdims=True) * inverse).max()
    return _cast(chosen, E4M3, [largest], _normed, x, inverse, gain)[0]


def _normed(x: jax.Array, inverse: jax.Array, gain: jax.Array) -> list[jax.Array]:
    return [(x * inverse * gain).astype(x.dtype)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(chosen: str, x: jax.Array, norm: Normed | None, weights: Weights) -> list[jax.Array]:
    return _forward(chosen, x, norm, weights)[0]


def _forward(chosen: str, x: jax.Array, norm: Normed | None, weights: Weights) -> Any:
    return _products(_normed_operand(chosen, norm) if norm else _operand(chosen, x, E4M3), weights)


def _products(x8: Operand, weights: Weights) -> tuple[list[jax.Array], Any]:
    """And what the backward pass needs."""
    products = [_product(x8.plain, _scaled(weight, x8.plain)) for weight in weights]
    saved = Scaled(*(checkpoint_name(array, SAVED) for array in x8.transposed))
    return products, (saved, weights)


def _backward(chosen: str, saved: Any, dys: list[jax.Array]) -> tuple[jax.Array, None, Any]:
    dx, d_weights = _gradients(saved, [_operand(chosen, dy, E5M2) for dy in dys])
    return dx, None, d_weights


def _gradients(saved: Any, cotangents: list[Operand]) -> tuple[jax.Array, Any]:
    x8_transposed, weights = saved
    dx_parts = []
    d_weights: list[jax.Array | None] = []
    for dy8, weight in zip(cotangents, weights, strict=True):
        dx_parts.append(_product(dy8.plain, _scaled(weight, dy8.plain).transposed()))
        if isinstance(weight, QuantizedWeight):
            d_weights.append(None)
        else:
            d_weight = _product(dy8.transposed, x8_transposed, "highest")
            d_weights.append(d_weight.astype(weight.dtype))
    # In this order XLA folds each add into a matmul.
    return functools.reduce(lambda total, part: part + total, dx_parts), tuple(d_weights)


_matmuls.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mlp(
    chosen: str, gating: Gating, x: jax.Array, norm: Normed | None, weights: Weights
) -> jax.Array:
    return _mlp_forward(chosen, gating, x, norm, weights)[0]


def _mlp_forward(
    chosen: str, gating: Gating, x: jax.Array, norm: Normed | None, weights: Weights
) -> Any:
    gate_up, first = _forward(chosen, x, norm, weights[:2])
    gated, pull_back = jax.vjp(gating, *gate_up)
    largest, *steepest = (jnp.abs(one).max() for one in (gated, *pull_back(jnp.ones_like(gated))))
    [gated8] = _cast(chosen, E4M3, [largest], _listed(gating), *gate_up)
    [y], second = _products(gated8, weights[2:])
    return y, (first, second, gate_up, steepest)


def _mlp_backward(chosen: str, gating: Gating, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """The scales come from a bound. It is some 2¹⁰ too high, of the 2³² that e5m2 spans."""
    first, second, gate_up, steepest = saved
    dy8, (_, [down]) = _operand(chosen, dy, E5M2), second
    d_gated, d_down = _gradients(second, [dy8])
    bound = dy.shape[1] * dy8.plain.bound() * _scaled(down, dy8.plain).bound()
    bounds = [bound * slope for slope in steepest]
    # Without the barrier XLA would keep the forward pass's float32 values for this one.
    arrays = lax.optimization_barrier((d_gated, *gate_up))
    dx, d_gate_up = _gradients(first, _cast(chosen, E5M2, bounds, _pull_back(gating), *arrays))
    return dx, None, (*d_gate_up, *d_down)


_mlp.defvjp(_mlp_forward, _mlp_backward)


@functools.lru_cache  # With the same function again, the kernel's trace is shared.
def _listed(gating: Gating) -> Callable[..., Sequence[jax.Array]]:
    return lambda gate, up: [gating(gate, up)]


@functools.lru_cache
def _pull_back(gating: Gating) -> Callable[..., Sequence[jax.Array]]:
    return lambda d_gated, gate, up: jax.vjp(gating, gate, up)[1](d_gated)
