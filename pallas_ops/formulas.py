"""What one vector was computed from, so that the matvec can compute it again as its prologue.

In decoding, a norm or a SwiGLU takes longer to launch than to run. So an op notes its result's
formula, the matvec reads the formula's operands in place of that result, and XLA drops the op if
nothing else reads it. A note holds for one array: whatever else is done to it gives a new one.

A few vectors are too much work for a prologue. Their kernel notes a copy in the matvec's layout.
Training in `fp8` hands its casts over in notes too.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import next_power_of_2

MOST_INTERLEAVED = 8  # vectors
INTERLEAVED_COLUMNS = 16

_notes: dict[int, object] = {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Formula:
    """An elementwise function of arrays of one shape, or of further formulas."""

    function: Callable[..., jax.Array] = dataclasses.field(metadata={"static": True})
    operands: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normed:
    """RMSNorm. The division by the root mean square can wait until after a product."""

    x: "Formula | jax.Array"
    gain: jax.Array
    eps: float = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interleaved:
    """A few vectors as the matvec reads them. Nothing need be written to those that pad them."""

    slices: jax.Array  # [columns / 16, vectors up to a power of two, 16]

    @staticmethod
    def shape_for(vectors: int, columns: int) -> tuple[int, int, int]:
        return columns // INTERLEAVED_COLUMNS, next_power_of_2(vectors), INTERLEAVED_COLUMNS

    def rows(self, vectors: int) -> jax.Array:
        return self.slices[:, :vectors].swapaxes(0, 1).reshape(vectors, -1)


class Pending:
    """It needs a kernel of XLA's anyway, which should take the next elementwise ops too."""


def evaluate(x: Formula | jax.Array) -> jax.Array:
    return x.function(*map(evaluate, x.operands)) if isinstance(x, Formula) else x


def noted(result: jax.Array, note: object) -> jax.Array:
    """`result`, whose note is kept for as long as it is."""
    _notes[id(result)] = note
    weakref.finalize(result, _notes.pop, id(result), None)
    return result


def note_of(x: jax.Array) -> object:
    return _notes.get(id(x))


def is_one_vector(x: jax.Array) -> bool:
    """Formulas are noted only for these, and only while they are traced."""
    return isinstance(x, jax.core.Tracer) and x.size == x.shape[-1]


def formula_of(x: jax.Array) -> Formula | Normed | Interleaved | None:
    return note if isinstance(note := note_of(x), Formula | Normed | Interleaved) else None


def pending(x: jax.Array) -> jax.Array:
    return noted(x, Pending()) if is_one_vector(x) else x


def is_pending(x: jax.Array) -> bool:
    return isinstance(note_of(x), Pending)


def expanded(x: jax.Array) -> Formula | jax.Array:
    """Its formula if that is elementwise, or else itself."""
    return formula if isinstance(formula := formula_of(x), Formula) else x


def reshaped(x: jax.Array, *shape: int) -> jax.Array:
    """`x.reshape`, which keeps an elementwise formula, and an interleaved copy of the same rows."""
    result, formula = x.reshape(shape), formula_of(x)
    if isinstance(formula, Interleaved):
        is_same = len(formula.slices) * INTERLEAVED_COLUMNS == result.shape[-1]
        return noted(result, formula) if is_same else result
    if not isinstance(formula, Formula):
        return result
    return noted(result, jax.tree.map(lambda operand: operand.reshape(shape), formula))


def aside(x: jax.Array) -> jax.Array:
    """Keep XLA from fusing one vector's op with a later one, for which a matvec would wait."""
    return jax.lax.optimization_barrier(x) if is_one_vector(x) else x


def in_one_kernel(arrays: list[jax.Array]) -> list[jax.Array]:
    """Have XLA make pending vectors together. A kernel reads the parts where they lie."""
    if len(arrays) < 2 or not all(map(is_pending, arrays)):
        return arrays
    whole = jax.lax.optimization_barrier(jnp.concatenate(arrays, axis=-1))
    return list(jax.lax.split(whole, [array.size for array in arrays], axis=whole.ndim - 1))


def elementwise(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Mark a function of arrays of one shape as fit to run inside the next product's kernel."""

    @functools.wraps(function)
    def noting(*arrays: jax.Array) -> jax.Array:
        result = function(*arrays)
        if not is_one_vector(result) or any(array.shape != result.shape for array in arrays):
            return result
        if any(map(is_pending, arrays)):
            return pending(result)
        return noted(result, Formula(function, arrays))

    return noting
