"""Matmuls in fp8, for both passes of training. cuBLAS multiplies.

Inputs and weights are e4m3, and gradients e5m2 (`casting.py`). A norm, an MLP's gate and its
gradient are computed inside the cast, and never written in 16 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from pallas_ops.dispatch import UnsupportedError, choose, device_obstacle
from pallas_ops.formulas import Normed, formula_of
from pallas_ops.fp8.casting import (
    E4M3,
    E5M2,
    Operand,
    Scaled,
    cast,
    normed_operand,
    operand,
    scaled_weight,
)
from pallas_ops.fused import Gating
from pallas_ops.quantized import QuantizedWeight, is_packed

if TYPE_CHECKING:
    from pallas_ops.weights import Weight

LEAST_SIDE = 64  # A narrower matrix, such as a delta rule's decay, would lose bits for no gain.
SAVED = "fp8"  # What the backward pass reads has this name under `jax.checkpoint`.

type Weights = tuple[Weight, ...]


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


def _inputs(x: jax.Array, dtype: DTypeLike | None = None) -> tuple[jax.Array, Normed | None]:
    """x as a matrix, and the norm that it came from."""
    if other := {x.dtype.name, jnp.dtype(dtype or x.dtype).name} - {"bfloat16"}:
        raise ValueError(f"fp8 matmuls take and give bfloat16, not {min(other)}")
    if reason := obstacle():
        raise UnsupportedError(f"fp8 {reason}")
    formula = formula_of(x)
    return x.reshape(-1, x.shape[-1]), formula if isinstance(formula, Normed) else None


def _product(left: Scaled, right: Scaled, precision: str | None = None) -> jax.Array:
    """`left @ right.T`. XLA knows this form, and never makes the widened matrices.

    By default the tensor cores keep fewer bits of a sum than float32 has. `highest` keeps them, for
    the long sums over a batch's tokens.
    """
    # Without the barrier XLA would drop the casts, or join products into one of 16 bits.
    left, right = lax.optimization_barrier((left, right))
    return jnp.einsum("ri,oi->ro", left.widened(), right.widened(), precision=precision)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(chosen: str, x: jax.Array, norm: Normed | None, weights: Weights) -> list[jax.Array]:
    return _forward(chosen, x, norm, weights)[0]


def _forward(chosen: str, x: jax.Array, norm: Normed | None, weights: Weights) -> Any:
    return _products(normed_operand(chosen, norm) if norm else operand(chosen, x, E4M3), weights)


def _products(x8: Operand, weights: Weights) -> tuple[list[jax.Array], Any]:
    """And what the backward pass needs."""
    products = [_product(x8.plain, scaled_weight(weight, x8.plain)) for weight in weights]
    saved = Scaled(*(checkpoint_name(array, SAVED) for array in x8.transposed))
    return products, (saved, weights)


def _backward(chosen: str, saved: Any, dys: list[jax.Array]) -> tuple[jax.Array, None, Any]:
    dx, d_weights = _gradients(saved, [operand(chosen, dy, E5M2) for dy in dys])
    return dx, None, d_weights


def _gradients(saved: Any, cotangents: list[Operand]) -> tuple[jax.Array, Any]:
    x8_transposed, weights = saved
    dx_parts = []
    d_weights: list[jax.Array | None] = []
    for dy8, weight in zip(cotangents, weights, strict=True):
        dx_parts.append(_product(dy8.plain, scaled_weight(weight, dy8.plain).transposed()))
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
    [gated8] = cast(chosen, E4M3, [largest], _listed(gating), *gate_up)
    [y], second = _products(gated8, weights[2:])
    return y, (first, second, gate_up, steepest)


def _mlp_backward(chosen: str, gating: Gating, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """The scales come from a bound. It is some 2¹⁰ too high, of the 2³² that e5m2 spans."""
    first, second, gate_up, steepest = saved
    dy8, (_, [down]) = operand(chosen, dy, E5M2), second
    d_gated, d_down = _gradients(second, [dy8])
    bound = dy.shape[1] * dy8.plain.bound() * scaled_weight(down, dy8.plain).bound()
    bounds = [bound * slope for slope in steepest]
    # Without the barrier XLA would keep the forward pass's float32 values for this one.
    arrays = lax.optimization_barrier((d_gated, *gate_up))
    dx, d_gate_up = _gradients(first, cast(chosen, E5M2, bounds, _pull_back(gating), *arrays))
    return dx, None, (*d_gate_up, *d_down)


_mlp.defvjp(_mlp_forward, _mlp_backward)


@functools.lru_cache  # With the same function again, the kernel's trace is shared.
def _listed(gating: Gating) -> Callable[..., Sequence[jax.Array]]:
    return lambda gate, up: [gating(gate, up)]


@functools.lru_cache
def _pull_back(gating: Gating) -> Callable[..., Sequence[jax.Array]]:
    return lambda d_gated, gate, up: jax.vjp(gating, gate, up)[1](d_gated)
