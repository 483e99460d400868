"""Matmuls in fp8, for both passes of training. cuBLAS multiplies.

Inputs and weights are e4m3, and gradients e5m2 (`casting.py`). A cast apart costs about what fp8
gains, so a norm (`norm.py`), an MLP's gate and their gradients hand over fp8 themselves. A gradient
must keep its array's dtype, so its fp8 goes beside it as a note (`formulas.py`). XLA drops the 16
bits if nothing else reads them, and an array that has no note is cast as it stands.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from pallas_ops.dispatch import UnsupportedError, choose, device_obstacle
from pallas_ops.formulas import Normed, note_of, noted
from pallas_ops.fp8.casting import (
    Operand,
    Scaled,
    cast,
    gradient_operand,
    normed_operand,
    operand,
    scaled_weight,
)
from pallas_ops.fused import Adapted, Gating
from pallas_ops.precision import E4M3, E5M2, as_matrix, dense_matmul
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
    _check(x, dtype)
    norm = note if isinstance(note := note_of(x), Normed) else None
    chosen = _caster(all(map(is_packed, weights)), implementation)
    return _matmuls(chosen, x, norm, tuple(weights))


def gated_matmul(
    gating: Gating, gate: jax.Array, up: jax.Array, down: Adapted, *, implementation: str = "auto"
) -> jax.Array:
    """`gating(gate, up)` times the transpose of `down`, whose adapter stays in 16 bits."""
    _check(gate)
    is_frozen = is_packed(down.weight) or down.rank > 0  # An adapter trains in its place.
    return _gated(_caster(is_frozen, implementation), gating, gate, up, down)


def obstacle() -> str | None:
    """A CPU rounds as a card does, which serves to try it. An older card would only be slower."""
    return None if jax.default_backend() == "cpu" else device_obstacle("fp8")


def is_wide(weight: Weight) -> bool:
    return min(weight.shape) >= LEAST_SIDE


def _caster(is_frozen: bool, implementation: str) -> str:
    """For frozen weights nothing reads the transposes, and XLA leaves those out."""
    if is_frozen or implementation not in ("auto", "pallas"):
        return "xla"
    return choose("fp8 cast", implementation, {"pallas": None})


def _check(x: jax.Array, dtype: DTypeLike | None = None) -> None:
    if other := {x.dtype.name, jnp.dtype(dtype or x.dtype).name} - {"bfloat16"}:
        raise ValueError(f"fp8 matmuls take and give bfloat16, not {min(other)}")
    if reason := obstacle():
        raise UnsupportedError(f"fp8 {reason}")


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
    x8 = normed_operand(chosen, norm) if norm else operand(chosen, x, E4M3)
    products, saved = _products(x8, weights)
    return [_in_rows_of(x, product) for product in products], saved


def _products(x8: Operand, weights: Weights) -> tuple[list[jax.Array], Any]:
    """And what the backward pass needs."""
    products = [_product(x8.plain, scaled_weight(weight, x8.plain)) for weight in weights]
    saved = Scaled(*(checkpoint_name(array, SAVED) for array in x8.transposed))
    return products, (saved, weights)


def _backward(chosen: str, saved: Any, dys: list[jax.Array]) -> tuple[jax.Array, None, Any]:
    dx, d_weights = _gradients(saved, [gradient_operand(chosen, dy) for dy in dys])
    return _in_rows_of(dys[0], dx), None, d_weights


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
def _gated(chosen: str, gating: Gating, gate: jax.Array, up: jax.Array, down: Adapted) -> jax.Array:
    return _gated_forward(chosen, gating, gate, up, down)[0]


def _gated_forward(
    chosen: str, gating: Gating, gate: jax.Array, up: jax.Array, down: Adapted
) -> Any:
    gate_up = as_matrix(gate), as_matrix(up)
    gated, pull_back = jax.vjp(gating, *gate_up)
    largest, *steepest = (jnp.abs(one).max() for one in (gated, *pull_back(jnp.ones_like(gated))))
    [gated8] = cast(chosen, E4M3, [largest], _listed(gating), *gate_up)
    [y], saved = _products(gated8, (down.weight,))
    narrow = dense_matmul(gated, down.a)
    y = y + dense_matmul(narrow, down.scaled_b) if down.rank else y
    return _in_rows_of(gate, y), (saved, gate_up, steepest, down, narrow)


def _gated_backward(chosen: str, gating: Gating, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """The scales come from a bound: the largest gradient, times the gate's steepest slope.

    A bound on that gradient too would save a pass, but on pretrained weights it is up to 2¹⁶ too
    high, and small values would underflow.
    """
    of_product, gate_up, steepest, down, narrow = saved
    d_gated, [d_weight] = _gradients(of_product, [gradient_operand(chosen, dy)])
    d_narrow = dense_matmul(as_matrix(dy), down.scaled_b.T)
    d_gated = d_gated + dense_matmul(d_narrow, down.a.T) if down.rank else d_gated
    bounds = [jnp.abs(d_gated).max() * slope for slope in steepest]
    # Without the barrier XLA would keep the forward pass's float32 values for this one.
    arrays = lax.optimization_barrier((d_gated, *gate_up))
    casts = cast(chosen, E5M2, bounds, _pull_back(gating), *arrays)
    d_gate_up = (_in_rows_of(dy, gradient) for gradient in _pull_back(gating)(*arrays))
    d_down = dataclasses.replace(
        down,
        weight=d_weight,
        a=dense_matmul(d_narrow.T, gating(*arrays[1:]).T).astype(down.a.dtype),
        b=dense_matmul(as_matrix(dy).T, narrow.T).astype(down.b.dtype) * down.scale,
    )
    return *map(noted, d_gate_up, casts), d_down


_gated.defvjp(_gated_forward, _gated_backward)


def _in_rows_of(array: jax.Array, matrix: jax.Array) -> jax.Array:
    """Outside of a `custom_vjp`, this reshape would part a gradient from its note."""
    return matrix.reshape(*array.shape[:-1], -1)


@functools.lru_cache  # With the same function again, the kernel's trace is shared.
def _listed(gating: Gating) -> Callable[..., Sequence[jax.Array]]:
    return lambda gate, up: [gating(gate, up)]


@functools.lru_cache
def _pull_back(gating: Gating) -> Callable[..., Sequence[jax.Array]]:
    return lambda d_gated, gate, up: jax.vjp(gating, gate, up)[1](d_gated)
