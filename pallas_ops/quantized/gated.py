"""An MLP's gate as the epilogue of a matvec: `gating(x @ gate.T, x @ up.T)` for up to 8 vectors.

A block takes the same strip of both matrices, with a warpgroup for each, which works as a block of
`matvec.py` does. So the gate is computed once, and not by every block of the next matvec. It is
written in the layout that the next matvec reads.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops.formulas import Interleaved, formula_of, noted
from pallas_ops.fused import Gating
from pallas_ops.fused.inlining import inlined
from pallas_ops.mosaic import Ref, meet, store, when
from pallas_ops.quantized import StandIn, Weights, implementation_for, is_packed, quantized_matmuls
from pallas_ops.quantized.matvec import (
    Loop,
    Plan,
    added_up,
    laid_out,
    launcher,
    multiply_strip,
    takes_formula,
    with_loop,
)
from pallas_ops.quantized.ptx import MAX_VECTORS
from pallas_ops.quantized.tiles import STEP_TILES, STRIP
from pallas_ops.quantized.weight import QuantizedWeight

MOST_GATED_VECTORS = MAX_VECTORS


def takes_gate(x: jax.Array, gate: Any, up: Any, implementation: str) -> bool:
    """Whether `gated_product` is for so many vectors, and for these dense or packed matrices.

    It is not where a strip needs several warpgroups, nor on other cards, whose loads take more
    registers: with blocks twice as large, fewer warpgroups would be resident.
    """
    if not (is_packed(gate) and is_packed(up) and (gate.kind, gate.shape) == (up.kind, up.shape)):
        return False
    vectors = x.size // x.shape[-1]
    return (
        0 < vectors <= MOST_GATED_VECTORS
        and gate.shape[1:] == x.shape[-1:]
        and gate.shape[0] % STRIP == 0
        and _plan(vectors, gate).warpgroups == 1
        and implementation_for(x, implementation) == "pallas"
    )


def gated_product(
    gating: Gating,
    x: jax.Array,
    gate: QuantizedWeight,
    up: QuantizedWeight,
    implementation: str = "auto",
) -> jax.Array:
    """`gating(*quantized_matmuls(x, [gate, up]))`, for an elementwise `gating`."""
    if not takes_gate(x, gate, up, implementation):
        raise ValueError(
            "a gated product needs pallas, a few vectors, and two tall packed matrices of one type "
            f"and shape, not {implementation} with {x.shape}, {gate.shape} and {up.shape}"
        )
    vectors, formula, weights = x.reshape(-1, x.shape[-1]), formula_of(x), (gate, up)
    formula = formula if formula and takes_formula(formula, weights) else None
    rows, copy = _gated(gating, vectors, weights, formula)
    result = rows.reshape(*x.shape[:-1], -1)
    return noted(result, copy) if len(rows) > 1 else result


def _plan(vectors: int, gate: QuantizedWeight) -> Plan:
    """That of the two matrices' plain matvec."""
    rows, columns = gate.shape
    return Plan.for_product(columns, 2 * rows // STRIP, is_portable=False, vectors=vectors)


@functools.partial(jax.jit, static_argnums=0)
def _gated_matvec(
    gating: Gating, x: jax.Array, weights: Weights, formula: StandIn
) -> tuple[jax.Array, Interleaved]:
    """The result, and the same as it was written. XLA drops the first if nothing reads it."""
    rows, columns = weights[0].shape
    plan = _plan(len(x), weights[0])

    def body(x: Ref, weights: Weights, out: Ref, partial: Ref, summed: Ref) -> None:
        strip, me = lax.axis_index("strips"), lax.axis_index("warpgroup")

        def multiply(weight: QuantizedWeight, loop: Loop) -> None:
            sums = multiply_strip(plan, x, weight, strip, 0, loop)
            partial[pl.ds(me * STEP_TILES, STEP_TILES)] = sums

        def multiply_own(loop: Loop) -> None:
            lax.switch(me, [functools.partial(multiply, weight, loop) for weight in weights])

        with_loop(multiply_own, plan, weights[0], warpgroups=2)
        meet(summed)

        @when(me == 0)
        def finish() -> None:
            halves = range(STEP_TILES), range(STEP_TILES, 2 * STEP_TILES)
            products = (added_up(partial, half, 0, out.shape[1], x, columns) for half in halves)
            [gated] = inlined(gating, *(product.astype(out.dtype) for product in products))
            store(out.at[strip], gated)

    (vectors, _), matrices = laid_out(x, formula, weights, plan)
    like = jax.ShapeDtypeStruct(Interleaved.shape_for(len(x), rows), x.dtype)
    copy = Interleaved(launcher(body, 2, like, rows // STRIP)(vectors, matrices))
    return copy.rows(len(x)), copy


def _forward(
    gating: Gating, x: jax.Array, weights: Weights, formula: StandIn
) -> tuple[tuple[jax.Array, Interleaved], tuple[jax.Array, Weights]]:
    return _gated(gating, x, weights, formula), (x, weights)


def _backward(
    gating: Gating, saved: tuple[jax.Array, Weights], cotangents: tuple[jax.Array, Interleaved]
) -> tuple[jax.Array, None, None]:
    """The two products were never written, so they are computed again."""
    x, weights = saved

    def apart(x: jax.Array) -> jax.Array:
        return gating(*quantized_matmuls(x, weights, implementation="pallas"))

    [dx] = jax.vjp(apart, x)[1](cotangents[0])
    return dx, None, None


_gated = jax.custom_vjp(_gated_matvec, nondiff_argnums=(0,))
_gated.defvjp(_forward, _backward)
