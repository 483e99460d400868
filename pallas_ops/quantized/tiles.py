"""How a quantized matrix lies on the device: in the order in which the tensor cores want it.

Sixteen rows make a *strip*. The strips are laid end to end and cut into *tiles* of 16 by 256
weights, so a width that is no multiple of 256 wastes nothing. A tile is 16 *slices* of 16 by 16,
each one tensor-core operand.

A tile's codes are split into *planes*: their low bits, and the rest. A plane of b bits is b arrays
of 16 by 16 half-words, each with 16 / b slices side by side in its bits. So one shift and one mask
turn a 32-bit word into two weights.

The 4-bit codes of a type with a table lie otherwise within each word: a byte holds one slice's pair
of columns, so that one lookup (`lookup.py`) takes two slices' pairs.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import cdiv

from pallas_ops.mosaic import Ref
from pallas_ops.quantized.kinds import Blocks, Kind

STRIP = SLICE = 16
TILE_COLUMNS = 256
TILE_SLICES = TILE_COLUMNS // SLICE
STEP_TILES = 4  # the matvec reads this many at once, one for each warp
# The place value of each [slice, row, pair, column of the pair] in a word of a type with a table.
_NIBBLE_VALUES = 16 ** np.arange(8, dtype=np.uint32).reshape(4, 1, 1, 2)


class Tiles(NamedTuple):
    """As arrays, or as views of memory. A term is a scale or an offset."""

    codes: Ref  # int32 [tiles, bits, 16 rows, 8 pairs of columns]
    terms: Ref  # [tiles, 16 rows, the groups' scales then their offsets]: floats; in a K-quant int8
    factors: Ref  # float16 [tiles, 1 or 2, 16 rows], which multiply a K-quant's terms; else None


class Plane(NamedTuple):
    shift: int  # its lowest bit in a code, and its first array in a tile
    width: int


def planes(kind: Kind) -> list[Plane]:
    low = 4 if kind.bits >= 4 else 2
    return [Plane(0, low)] + [Plane(low, kind.bits - low)] * (kind.bits > low)


def window(columns: int) -> int:
    """How many consecutive tiles are sure to hold a whole strip, wherever in a tile it starts."""
    latest_start = -math.gcd(columns, TILE_COLUMNS) % TILE_COLUMNS
    return cdiv(latest_start + columns, TILE_COLUMNS)


def strip_span(columns: int) -> int:
    """The tiles that the matvec reads for a strip: its window, but at least one step."""
    return max(window(columns), STEP_TILES)


@functools.partial(jax.jit, static_argnames=("kind", "row_bytes"))
def from_file(data: jax.Array, kind: Kind, row_bytes: int) -> Tiles:
    """Repack uint8 [rows, bytes of a row], with blocks of zeros after each up to `row_bytes`."""
    blocks_in_row = row_bytes // kind.block_bytes
    blocks_in_tile = TILE_COLUMNS // kind.block_weights
    strips = jnp.pad(data, ((0, -len(data) % STRIP), (0, row_bytes - data.shape[1])))
    strips = strips.reshape(-1, STRIP, blocks_in_row, kind.block_bytes)
    blocks = strips.swapaxes(1, 2).reshape(-1, STRIP, kind.block_bytes)
    count = max(cdiv(len(blocks), blocks_in_tile), strip_span(blocks_in_row * kind.block_weights))
    blocks = jnp.pad(blocks, ((0, count * blocks_in_tile - len(blocks)), (0, 0), (0, 0)))
    parts = kind.unpack(blocks.reshape(-1, kind.block_bytes))

    slices = parts.codes.reshape(count, blocks_in_tile, STRIP, -1, SLICE).swapaxes(2, 3)
    codes = _pack_codes(slices.reshape(count, TILE_SLICES, STRIP, SLICE), kind)
    coarse = parts.coarse.reshape(count, blocks_in_tile, STRIP, kind.terms)
    if parts.fine is None:
        return Tiles(codes, coarse.transpose(0, 2, 3, 1).reshape(count, STRIP, -1), None)
    return Tiles(codes, parts.fine.reshape(count, STRIP, -1), coarse[:, 0].swapaxes(1, 2))


@functools.partial(jax.jit, static_argnames=("kind", "shape"))
def to_file(tiles: Tiles, kind: Kind, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `from_file`."""
    rows, columns = shape
    blocks_in_row = columns // kind.block_weights

    def by_block(fields: jax.Array) -> jax.Array:
        """[tiles, blocks in a tile, rows, fields] to the file's order."""
        strips = fields.reshape(-1, *fields.shape[2:])[: cdiv(rows, STRIP) * blocks_in_row]
        ordered = strips.reshape(-1, blocks_in_row, *fields.shape[2:]).swapaxes(1, 2)
        return ordered.reshape(-1, fields.shape[-1])[: rows * blocks_in_row]

    codes = to_rows(_unpack_codes(tiles.codes, kind).astype(jnp.uint8), shape)
    codes = codes.reshape(-1, kind.block_weights)
    if tiles.factors is None:
        terms = tiles.terms.reshape(len(tiles.terms), STRIP, kind.terms, -1)
        parts = Blocks(codes, by_block(terms.transpose(0, 3, 1, 2)), None)
    else:
        coarse = by_block(tiles.factors.swapaxes(1, 2)[:, None])
        parts = Blocks(codes, coarse, by_block(tiles.terms[:, None]))
    return kind.pack(parts).reshape(rows, -1)


def values(tiles: Tiles, kind: Kind) -> jax.Array:
    """The weights, as float32 [tiles, 16 slices, rows, 16 columns]."""
    terms = jnp.repeat(_terms(tiles, kind), kind.group // SLICE, axis=2)[..., None]
    codes = _unpack_codes(tiles.codes, kind)
    if kind.levels:
        levels = jnp.array(kind.levels, jnp.float32).at[codes].get(mode="promise_in_bounds")
    else:
        levels = kind.step * codes.astype(jnp.float32) - kind.zero
    scaled = terms[:, 0] * levels
    return scaled + kind.offset_sign * terms[:, 1] if kind.terms == 2 else scaled


def gathered_values(tiles: Tiles, kind: Kind) -> jax.Array:
    """`values`, in a form that XLA fuses with the gather that made the tiles."""
    return values(tiles if kind.levels else tiles._replace(codes=_half_words(tiles.codes)), kind)


def bound(tiles: Tiles, kind: Kind) -> jax.Array:
    """The largest magnitude that any code could give a weight. It reads no codes."""
    terms = _terms(tiles, kind)
    levels = kind.levels or (-kind.zero, kind.step * (2**kind.bits - 1) - kind.zero)
    offsets = kind.offset_sign * terms[:, 1] if kind.terms == 2 else 0
    low, high = (jnp.abs(terms[:, 0] * level + offsets) for level in (min(levels), max(levels)))
    return jnp.maximum(low, high).max()


def to_rows(slices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[tiles, 16 slices, 16 rows, 16 columns] to the matrix."""
    rows, columns = shape
    per_strip = columns // SLICE
    used = slices.reshape(-1, STRIP, SLICE)[: cdiv(rows, STRIP) * per_strip]
    return used.reshape(-1, per_strip, STRIP, SLICE).swapaxes(1, 2).reshape(-1, columns)[:rows]


def _terms(tiles: Tiles, kind: Kind) -> jax.Array:
    """The scales, then any offsets, as float32 [tiles, 1 or 2, groups, rows]."""
    terms = tiles.terms.reshape(*tiles.terms.shape[:2], kind.terms, -1).transpose(0, 2, 3, 1)
    terms = terms.astype(jnp.float32)
    return terms if tiles.factors is None else terms * tiles.factors[:, :, None].astype(jnp.float32)


def _pack_codes(slices: jax.Array, kind: Kind) -> jax.Array:
    """[tiles, 16 slices, rows, 16 columns] to `Tiles.codes`."""
    if kind.levels:
        pairs = slices.astype(jnp.uint32).reshape(len(slices), 4, 4, STRIP, -1, 2)
        return (pairs * _NIBBLE_VALUES).sum((2, 5)).view(jnp.int32)
    halves = []
    for shift, width in planes(kind):
        bits = slices.astype(jnp.uint16) >> shift & (1 << width) - 1
        by_array = bits.reshape(len(slices), width, -1, STRIP, SLICE)
        halves.append((by_array * _place_values(width)).sum(2, jnp.uint16))
    return jnp.concatenate(halves, axis=1).view(jnp.int32)


def _unpack_codes(codes: jax.Array, kind: Kind) -> jax.Array:
    """The inverse of `_pack_codes`."""
    if kind.levels:
        words = codes.view(jnp.uint32)[:, :, None, :, :, None]
        pairs = words * _NIBBLE_VALUES[::-1, ..., ::-1] >> 28
        return pairs.reshape(len(codes), TILE_SLICES, -1, SLICE)
    halves = codes.view(jnp.uint16)[:, :, None]
    parts = [  # Each slice moves to the top of its half-word, and from there to the bottom.
        (halves[:, shift : shift + width] * _place_values(width)[::-1] >> 16 - width) << shift
        for shift, width in planes(kind)
    ]
    return functools.reduce(
        jnp.add, (part.reshape(len(part), -1, *part.shape[3:]) for part in parts)
    )


def _half_words(words: jax.Array) -> jax.Array:
    """`words.view(uint16)`, across which XLA would not fuse a gather with its readers."""
    halves = words[..., None] >> np.array([0, 16], np.int32)
    return halves.astype(jnp.uint16).reshape(*words.shape[:-1], -1)


def _place_values(width: int) -> np.ndarray:
    """Two to the power of where in a half-word each of its slices lies.

    These multiply in place of shifts. XLA would compute evenly spaced shifts once, then try to fuse
    every pair of their readers, which is slow to compile.
    """
    return 1 << np.arange(0, 16, width, dtype=np.uint16)[:, None, None]
