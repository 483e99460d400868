"""One warp's tile of codes times up to eight vectors, for every type in `kinds.py`.

No weight is ever scaled. The tensor cores sum the codes, as floats (`unpacking.py`), against the
vectors exactly, and a group's scale and offset are applied to its sums in float32.

The tensor cores give eight columns of sums. With several vectors each has a column, and the groups
come one after another. With one vector, eight groups get a column each, which leaves an eighth as
many sums to scale.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.formulas import Formula, Normed, evaluate
from pallas_ops.mosaic import Ref, filled, load, spread
from pallas_ops.quantized.kinds import Kind
from pallas_ops.quantized.ptx import FRAGMENT, MAX_VECTORS, only_vector, vectors_layout, warp_mma
from pallas_ops.quantized.tiles import SLICE, STEP_TILES, STRIP, Tiles
from pallas_ops.quantized.unpacking import as_floats, excess, group_terms, twice

SUMS = (STEP_TILES, STRIP, MAX_VECTORS)

# For each range of groups that are summed together, their slices of the vectors.
type Operands = dict[range, list[jax.Array]]
type Vector = Ref | Formula | Normed


class Totals(NamedTuple):
    """What a warp has summed so far."""

    products: jax.Array  # shaped `SUMS`
    squares: jax.Array | None  # of a norm's input, shaped like an operand

    @classmethod
    def zeros(cls, x: Vector) -> "Totals":
        shape, layout = (STEP_TILES, MAX_VECTORS, SLICE), vectors_layout(MAX_VECTORS)
        squares = filled(shape, 0, layout) if isinstance(x, Normed) else None
        return cls(filled(SUMS, 0, FRAGMENT), squares)

    def unless(self, warps: jax.Array, before: "Totals") -> "Totals":
        """So many of the first warps keep what they had before, so that no tile counts twice."""

        def choose(new: jax.Array, old: jax.Array, layout: Any) -> jax.Array:
            warp = plgpu.broadcasted_iota(jnp.int32, new.shape, 0, layout=layout)
            return jnp.where(warp < warps, old, new)

        products = choose(self.products, before.products, FRAGMENT)
        if self.squares is None or before.squares is None:
            return Totals(products, None)
        return Totals(products, choose(self.squares, before.squares, vectors_layout(MAX_VECTORS)))

    def by_vector(self, count: int) -> jax.Array:
        """Each vector's sum in its own column. After a norm's one vector come its squares."""
        if count > 1:
            return self.products
        sums = spread(self.products.sum(axis=2), SUMS, (0, 1), FRAGMENT)
        if self.squares is None:
            return sums
        column = plgpu.broadcasted_iota(jnp.int32, SUMS, 2, layout=FRAGMENT)
        return jnp.where(
            column == 0, sums, spread(self.squares.sum(axis=2).sum(axis=1), SUMS, (0,), FRAGMENT)
        )


def load_operands(x: Vector, squares: jax.Array | None) -> tuple[Operands, jax.Array | None]:
    """Each array of x is [warps, groups, slices in a group, vectors, 16].

    Of a norm, this is the input times the gain, and the input's squares are added to `squares`.
    """
    _, groups, parts, count, _ = (first := jax.tree.leaves(x)[0]).shape
    together = MAX_VECTORS if count == 1 else 1

    def read(group: int, part: int, array: Ref) -> jax.Array:
        own = (
            array.at[:, group : group + together, part, 0]
            if count == 1
            else array.at[:, group, part]
        )
        return load(own, vectors_layout(own.shape[1]))

    operands: Operands = {}
    for group, part in itertools.product(range(0, groups, together), range(parts)):
        loaded = jax.tree.map(functools.partial(read, group, part), x)
        if isinstance(loaded, Normed) and squares is not None:
            values = evaluate(loaded.x).astype(jnp.float32)
            squares += values * values
            loaded = (values * loaded.gain).astype(first.dtype)
        operands.setdefault(range(group, group + together), []).append(evaluate(loaded))
    return operands, squares


def add_products(
    total: jax.Array, tiles: Tiles, kind: Kind, operands: Operands, dtype: DTypeLike
) -> jax.Array:
    """Add each warp's tile times its part of the vectors to `total`, shaped `SUMS`."""
    words = [load(tiles.codes.at[:, array], FRAGMENT) for array in range(kind.bits)]
    weights = as_floats(words, kind, dtype)
    minus_excess = filled(SUMS, twice(-excess(kind), dtype), FRAGMENT, jnp.int32)

    for groups, slices in operands.items():
        # -excess times the sum of the inputs. It cancels the excess, and the offset needs that sum.
        correction = filled(SUMS, 0, FRAGMENT)
        for vectors in slices if excess(kind) else ():
            correction = warp_mma(correction, minus_excess, vectors)
        dots = correction
        for group, vectors in itertools.product(groups, slices):
            own = only_vector(vectors, group - groups.start) if len(groups) > 1 else vectors
            for pairs in next(weights):
                dots = warp_mma(dots, pairs, own)
        total += dots * group_terms(tiles, kind, 0, groups)
        if kind.terms == 2:
            offsets = group_terms(tiles, kind, 1, groups)
            total += correction * (offsets * (kind.offset_sign / -excess(kind)))
    return total
