"""Four strips of a packed matrix as a warpgroup's operand of the tensor cores, a tile at a time."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic import Ref, filled, is_interpreted
from pallas_ops.quantized import ptx
from pallas_ops.quantized.kinds import Kind
from pallas_ops.quantized.ptx import FRAGMENT, WORDS
from pallas_ops.quantized.tiles import SLICE, STRIP, TILE_COLUMNS, Tiles
from pallas_ops.quantized.unpacking import as_floats, excess, group_terms, twice
from pallas_ops.quantized.weight import QuantizedWeight

WARPS = 4
ROWS = WARPS * STRIP  # of a warpgroup
CHUNK = 64  # the columns of one asynchronous product, during which the next are unpacked


def folded(x: jax.Array) -> tuple[jax.Array, int]:
    """If a strip ends inside a tile, `fold` strips count as one that does not.

    Then x is repeated along a diagonal, so that each copy meets one of them.
    """
    fold = TILE_COLUMNS // math.gcd(x.shape[1], TILE_COLUMNS)
    return jax.scipy.linalg.block_diag(*[x] * fold), fold


def unfolded(product: jax.Array, fold: int, tokens: int, weight: QuantizedWeight) -> jax.Array:
    copies = product[: fold * tokens].reshape(fold, tokens, -1, STRIP)
    return copies.transpose(1, 2, 0, 3).reshape(tokens, -1)[:, : weight.shape[0]]


def by_strip(weight: QuantizedWeight, fold: int = 1, multiple: int = 1) -> Tiles:
    """Each part as [strips, tiles of a strip, ...]. At the usual sizes nothing is copied."""
    rows, columns = weight.shape
    strips = pl.cdiv(rows, STRIP * fold * multiple) * multiple
    tiles = columns * fold // TILE_COLUMNS

    def cut(part: jax.Array) -> jax.Array:
        padding = [(0, strips * tiles - len(part), 0)] + [(0, 0, 0)] * (part.ndim - 1)
        return lax.pad(part, part.dtype.type(0), padding).reshape(strips, tiles, *part.shape[1:])

    return jax.tree.map(cut, weight.tiles)


def in_lines(part: jax.Array) -> jax.Array:
    """The copy engine is slow on short lines. The interpreter cannot reshape a view of memory."""
    line = min(math.prod(part.shape[2:]), 128)
    return part if is_interpreted() else part.reshape(*part.shape[:2], -1, line)


def from_lines(tiles: Tiles) -> Tiles:
    if is_interpreted():
        return tiles
    return Tiles(
        tiles.codes.reshape(WARPS, -1, *WORDS[1:]),
        tiles.terms.reshape(WARPS, STRIP, -1),
        None if tiles.factors is None else tiles.factors.reshape(WARPS, -1, STRIP),
    )


def tile_bytes(matrix: Tiles) -> int:
    return sum(math.prod(part.shape[2:]) * part.dtype.itemsize for part in jax.tree.leaves(matrix))


def buffers(matrix: Tiles, stages: int, warpgroups: int) -> Tiles:
    """Shared memory for a tile of each warp's strip."""
    return jax.tree.map(
        lambda part: plgpu.SMEM((stages, warpgroups * WARPS, *part.shape[2:]), part.dtype), matrix
    )


def own_tiles(buffers: Tiles, slot: jax.Array, warpgroup: jax.Array) -> Tiles:
    own = pl.ds(warpgroup * WARPS, WARPS)
    return from_lines(jax.tree.map(lambda part: part.at[slot, own], buffers))


def add_product(total: Ref, tiles: Tiles, kind: Kind, x: Ref, slot: jax.Array) -> None:
    """Add the tiles times the transpose of `x[slot]`. Both may then be overwritten."""
    for index, chunk in enumerate(chunks(tiles, kind, x.dtype)):
        plgpu.wgmma(total, chunk, x.at[slot, :, pl.ds(index * CHUNK, CHUNK)].T)
        plgpu.wgmma_wait(1)
    plgpu.wgmma_wait(0)
    plgpu.commit_smem()  # Every warp must have read them.


def chunks(
    tiles: Tiles, kind: Kind, dtype: DTypeLike, *, is_exact: bool = False
) -> Iterator[jax.Array]:
    """The weights of four tiles, one above the other, some columns at a time."""
    words = [ptx.load_interleaved(tiles.codes.at[:, array]) for array in range(kind.bits)]
    for some in itertools.batched(slices(words, tiles, kind, dtype, is_exact), CHUNK // SLICE):
        yield ptx.as_operand(some, dtype)


def slices(
    words: Sequence[jax.Array], tiles: Tiles, kind: Kind, dtype: DTypeLike, is_exact: bool = False
) -> Iterator[jax.Array]:
    """For each slice of the tiles whose codes are `words`, its weights in pairs.

    A level is exact in 16 bits. With an offset it is centred, or the rounding of the scale would
    count in full beside a small weight. `is_exact` spends more instructions, to round only once.
    """
    centre = 2 ** (kind.bits - 1) if kind.terms == 2 and not is_exact else 0
    terms = []
    for groups in itertools.batched(range(TILE_COLUMNS // kind.group), WORDS[2]):
        eight = range(groups[0], groups[-1] + 1)
        scales = group_terms(tiles, kind, 0, eight)
        offsets = filled(WORDS, 0, FRAGMENT)
        if kind.terms == 2:
            offsets = kind.offset_sign * group_terms(tiles, kind, 1, eight) + centre * scales
        both = [lax.bitcast_convert_type(floats, jnp.int32) for floats in (scales, offsets)]
        terms.append(both if is_exact else [ptx.paired(both[0], both[1], dtype)])

    start = [filled(WORDS, twice(-excess(kind) - centre, dtype), FRAGMENT, jnp.int32)]
    add = functools.partial(ptx.add_pairs, dtype=dtype)
    scale: Any = ptx.scale_pairs_in_float32 if is_exact else ptx.scale_pairs
    for index, floats in enumerate(as_floats(words, kind, dtype)):
        group, place = divmod(index * SLICE, kind.group)
        if not place:
            own = [ptx.column(term, group % WORDS[2]) for term in terms[group // WORDS[2]]]
        # From the largest, so that each sum is exact.
        levels = functools.reduce(add, reversed([*floats, *start * (not kind.levels)]))
        yield scale(levels, *own, dtype)
