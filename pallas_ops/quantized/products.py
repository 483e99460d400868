"""One warp's tile of codes times up to eight vectors, for every type in `kinds.py`.

No weight is ever converted or scaled. OR-ing a code into the mantissa of 128.0 makes it the float
128 + code. The tensor cores sum those against the vectors exactly, and a group's scale and offset
are applied to its sums in float32.

The tensor cores give eight columns of sums. With several vectors each has a column, and the groups
come one after another. With one vector, eight groups get a column each, which leaves an eighth as
many sums to scale.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_ops.mosaic import Ref, filled, load, spread
from pallas_ops.quantized.kinds import Kind
from pallas_ops.quantized.ptx import (
    FRAGMENT,
    MAX_VECTORS,
    mask_and_set,
    only_vector,
    vectors_layout,
    warp_mma,
)
from pallas_ops.quantized.tiles import STEP_TILES, STRIP, TILE_COLUMNS, Plane, Tiles, planes

SUMS = (STEP_TILES, STRIP, MAX_VECTORS)
BIAS = 128  # the power of two whose bfloat16 mantissa counts in ones

# For each range of groups that are summed together, their slices of the vectors.
type Operands = dict[range, list[jax.Array]]


def load_operands(x: Ref) -> Operands:
    """x is [warps, groups, slices in a group, vectors, 16]."""
    _, groups, parts, count, _ = x.shape
    together = MAX_VECTORS if count == 1 else 1

    def operand(first: int, part: int) -> jax.Array:
        source = x.at[:, first : first + together, part, 0] if count == 1 else x.at[:, first, part]
        return load(source, vectors_layout(source.shape[1]))

    return {
        range(first, first + together): [operand(first, part) for part in range(parts)]
        for first in range(0, groups, together)
    }


def add_products(
    total: jax.Array, tiles: Tiles, kind: Kind, operands: Operands, dtype: DTypeLike
) -> jax.Array:
    """Add each warp's tile times its part of the vectors to `total`, shaped `SUMS`."""
    words = [load(tiles.codes.at[:, array], FRAGMENT) for array in range(kind.bits)]
    # By how much a code's planes, as floats, add up to more than the code stands for.
    excess = kind.zero + sum(BIAS << plane.shift for plane in planes(kind))
    minus_excess = filled(SUMS, _twice(-excess, dtype), FRAGMENT, jnp.int32)

    for groups, slices in operands.items():
        # -excess times the sum of the inputs. It cancels the excess, and the offset needs that sum.
        correction = filled(SUMS, 0, FRAGMENT)
        for vectors in slices:
            correction = warp_mma(correction, minus_excess, vectors)
        dots = correction
        for group, (part, vectors) in itertools.product(groups, enumerate(slices)):
            own = only_vector(vectors, group - groups.start) if len(groups) > 1 else vectors
            for plane in planes(kind):
                dots = warp_mma(
                    dots, _as_floats(words, plane, group * len(slices) + part, dtype), own
                )
        total += dots * _term(tiles, kind, 0, groups)
        if kind.terms == 2:
            total += correction * (_term(tiles, kind, 1, groups) * (kind.offset_sign / -excess))
    return total


def by_vector(total: jax.Array, count: int) -> jax.Array:
    """Leave each vector's sum in its own column."""
    return total if count > 1 else spread(total.sum(axis=2), SUMS, (0, 1), FRAGMENT)


def _as_floats(words: Sequence[jax.Array], plane: Plane, index: int, dtype: DTypeLike) -> jax.Array:
    """One slice of one plane, as pairs of floats: (128 + its bits) * 2 ** plane.shift."""
    array, position = divmod(index * plane.width, 16)
    ones = jnp.finfo(dtype).nmant - 7  # the mantissa bit of 128.0 that is worth 1
    word = words[plane.shift + array]
    moved = word >> (position - ones) if position >= ones else word << (ones - position)
    return mask_and_set(
        moved, (((1 << plane.width) - 1) << ones) * 0x10001, _twice(BIAS << plane.shift, dtype)
    )


def _term(tiles: Tiles, kind: Kind, term: int, groups: range) -> jax.Array:
    """The scale (term 0) or the offset (term 1) for each of the sums, in float32."""

    def for_each_row(values: Ref) -> jax.Array:
        return spread(load(values, FRAGMENT.reduce(2)).astype(jnp.float32), SUMS, (0, 1), FRAGMENT)

    start = term * (TILE_COLUMNS // kind.group) + groups.start
    if len(groups) > 1:
        columns = tiles.terms.at[:, :, start : start + len(groups)]
        values = load(columns, FRAGMENT).astype(jnp.float32)
    else:
        values = for_each_row(tiles.terms.at[:, :, start])
    return values * for_each_row(tiles.factors.at[:, term]) if kind.is_k_quant else values


def _twice(value: float, dtype: DTypeLike) -> int:
    """A word that holds `value` in both halves."""
    return int(np.full(2, value, dtype).view(np.int32)[0])
