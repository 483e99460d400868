"""One warp's tile of codes times up to eight vectors, for every type in `kinds.py`.

No weight is ever converted or scaled. OR-ing a code into the mantissa of 128.0 makes it the float
128 + code. The tensor cores sum those against the vectors exactly, and a group's scale and offset
are applied to its sums in float32. A type with a table first looks its codes up (`lookup.py`).

The tensor cores give eight columns of sums. With several vectors each has a column, and the groups
come one after another. With one vector, eight groups get a column each, which leaves an eighth as
many sums to scale.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_ops.mosaic import Ref, filled, load, spread
from pallas_ops.quantized.kinds import Kind
from pallas_ops.quantized.lookup import OTHER_HALF, Table
from pallas_ops.quantized.ptx import (
    FRAGMENT,
    MAX_VECTORS,
    in_register,
    mask_and_set,
    only_vector,
    pick_bytes,
    vectors_layout,
    warp_mma,
)
from pallas_ops.quantized.tiles import STEP_TILES, STRIP, TILE_COLUMNS, TILE_SLICES, Tiles, planes

SUMS = (STEP_TILES, STRIP, MAX_VECTORS)
BIAS = 128  # the power of two whose bfloat16 mantissa counts in ones

# For each range of groups that are summed together, their slices of the vectors.
type Operands = dict[range, list[jax.Array]]
# For each slice of a tile in turn, the arrays of pairs of floats whose products are added.
type Slices = Iterator[Iterable[jax.Array]]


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
    weights = (_looked_up if kind.levels else _biased)(words, kind, dtype)
    # By how much a code's floats add up to more than its level.
    excess = 0 if kind.levels else kind.zero + sum(BIAS << plane.shift for plane in planes(kind))
    minus_excess = filled(SUMS, _twice(-excess, dtype), FRAGMENT, jnp.int32)

    for groups, slices in operands.items():
        # -excess times the sum of the inputs. It cancels the excess, and the offset needs that sum.
        correction = filled(SUMS, 0, FRAGMENT)
        for vectors in slices if excess else ():
            correction = warp_mma(correction, minus_excess, vectors)
        dots = correction
        for group, vectors in itertools.product(groups, slices):
            own = only_vector(vectors, group - groups.start) if len(groups) > 1 else vectors
            for pairs in next(weights):
                dots = warp_mma(dots, pairs, own)
        total += dots * _term(tiles, kind, 0, groups)
        if kind.terms == 2:
            total += correction * (_term(tiles, kind, 1, groups) * (kind.offset_sign / -excess))
    return total


def by_vector(total: jax.Array, count: int) -> jax.Array:
    """Leave each vector's sum in its own column."""
    return total if count > 1 else spread(total.sum(axis=2), SUMS, (0, 1), FRAGMENT)


def _biased(words: Sequence[jax.Array], kind: Kind, dtype: DTypeLike) -> Slices:
    """For each slice, each plane as pairs of floats: (128 + step * its bits) * 2 ** its shift."""
    lowest = jnp.finfo(dtype).nmant - 7 + kind.step // 2  # the mantissa bit that is worth a step

    def as_floats(index: int, shift: int, width: int) -> jax.Array:
        array, position = divmod(index * width, 16)
        word = words[shift + array]
        moved = word >> (position - lowest) if position >= lowest else word << (lowest - position)
        mask = ((1 << width) - 1) << lowest
        return mask_and_set(moved, mask * 0x10001, _twice(BIAS << shift, dtype))

    for index in range(TILE_SLICES):
        yield itertools.starmap(functools.partial(as_floats, index), planes(kind))


def _looked_up(words: Sequence[jax.Array], kind: Kind, dtype: DTypeLike) -> Slices:
    """For each slice, two arrays of pairs of floats that add up to its levels.

    A magnitude becomes the low byte of a float whose mantissa counts in the table's units. The
    floats of the table's two halves have opposite signs, so their biases cancel.
    """
    table = Table.of(kind.levels)
    bias = table.unit * 2 ** jnp.finfo(dtype).nmant
    plus_bias, minus_bias = (in_register(_twice(sign * bias, dtype), SUMS) for sign in (1, -1))
    low_start, high_start = (in_register(half % 2**32, SUMS) for half in (table.low, table.high))
    for word in words:
        for codes in word, word >> 16:
            low = pick_bytes(low_start, table.low >> 32, codes)
            high = pick_bytes(high_start, table.high >> 32, codes ^ OTHER_HALF)
            for pair in 0x5150, 0x5352:  # two magnitudes, each under the high byte of the bias
                yield pick_bytes(low, minus_bias, pair), pick_bytes(high, plus_bias, pair)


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
