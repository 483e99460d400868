"""Taking a gradient's fp8 into and out of a jitted function, where its note would be lost.

An array crosses with a companion of zeros, whose own gradient is that fp8. Codes cannot be added
up, so `_arrive` alone may read a companion, and only once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_ops.formulas import note_of, noted
from pallas_ops.fp8.casting import ScaledRows
from pallas_ops.precision import E5M2, as_matrix


def jit_in_fp8(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`. The first argument and the first result are activations."""

    def inside(x: tuple[jax.Array, ScaledRows], *others: Any) -> Any:
        y, *rest = function(_arrive(*x), *others)
        return _leave(y), *rest

    def outside(x: jax.Array, *others: Any) -> Any:
        y, *rest = jitted(_leave(x), *others)
        return _arrive(*y), *rest

    jitted = jax.jit(inside, **options)
    return outside


@jax.custom_vjp
def _leave(x: jax.Array) -> tuple[jax.Array, ScaledRows]:
    rows, columns = as_matrix(x).shape
    return x, ScaledRows(jnp.zeros((rows, columns), E5M2), jnp.zeros(rows, jnp.float32))


@jax.custom_vjp
def _arrive(x: jax.Array, _: ScaledRows) -> jax.Array:
    return x


def _with_fp8(_: None, dx: jax.Array) -> tuple[jax.Array, ScaledRows]:
    note = note_of(dx)
    return dx, note if isinstance(note, ScaledRows) else ScaledRows.of(as_matrix(dx))


_leave.defvjp(lambda x: (_leave(x), None), lambda _, both: (noted(*both),))
_arrive.defvjp(lambda *both: (_arrive(*both), None), _with_fp8)
