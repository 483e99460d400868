"""A quantized matrix, repacked without loss into the order in which the tensor cores want it.

Sixteen rows make a *strip*. The strips are laid end to end and cut into *tiles* of 16 by 256 weights, so a width
that is no multiple of 256 wastes nothing. A tile is 16 *slices* of 16 by 16, each one tensor-core operand. Its codes
are split in *planes*, the low 4 bits and the rest, and a plane of b bits is b arrays of 16 by 16 half-words, each
with 16 / b slices side by side in its bits. So one shift and one mask turn a 32-bit word into two weights.
"""

import dataclasses
import functools
import math
from typing import ClassVar, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import cdiv
from jax.typing import DTypeLike

from pallas_ops.mosaic import Ref
from pallas_ops.quantized.kinds import KINDS, Blocks, Kind

STRIP = SLICE = 16
TILE_COLUMNS = 256
STEP_TILES = 4  # the matvec reads this many at once, one for each warp


class Tiles(NamedTuple):
    """As arrays, or as views of memory."""

    codes: Ref  # int32 [tiles, bits, 16 rows, 8 pairs of columns]
    terms: Ref  # [tiles, 16 rows, the groups' scales then their offsets]: float16, or int8 in a K-quant
    factors: Ref  # float16 [tiles, 1 or 2, 16 rows]: what a K-quant's scales and offsets are multiplied by; else None


class Plane(NamedTuple):
    shift: int  # its lowest bit in a code, and its first array in a tile
    width: int


def planes(kind: Kind) -> list[Plane]:
    return [Plane(0, 4)] + [Plane(4, kind.bits - 4)] * (kind.bits > 4)


def window(columns: int) -> int:
    """How many consecutive tiles are sure to hold a whole strip, wherever in a tile it starts."""
    latest_start = -math.gcd(columns, TILE_COLUMNS) % TILE_COLUMNS
    return cdiv(latest_start + columns, TILE_COLUMNS)


def strip_span(columns: int) -> int:
    """The tiles that the matvec reads for a strip: its window, in whole steps."""
    return cdiv(window(columns), STEP_TILES) * STEP_TILES


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """A frozen [rows, columns] matrix in one of GGML's block types. It is a pytree, and its leaves are private."""

    KINDS: ClassVar[tuple[str, ...]] = tuple(KINDS)

    tiles: Tiles
    kind: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_ggml(
        cls, data: np.ndarray | jax.Array | bytes, kind: str, shape: tuple[int, int]
    ) -> "QuantizedWeight":
        """Repack a tensor's bytes, as they stand in a GGUF file, on the default device."""
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is not one of the packed types: {', '.join(KINDS)}")
        layout, (rows, columns) = KINDS[kind], map(int, shape)
        if rows < 1 or columns < 1 or columns % layout.block_weights:
            raise ValueError(
                f"a {kind} matrix needs columns in multiples of {layout.block_weights}, not {shape}"
            )
        array = data if isinstance(data, np.ndarray | jax.Array) else np.frombuffer(data, np.uint8)
        size = layout.file_bytes((rows, columns))
        if array.dtype != np.uint8 or array.size != size:
            raise ValueError(
                f"a {kind} matrix of {shape} is {size} uint8 values, not {array.size} of {array.dtype}"
            )
        return cls(_repack(array.reshape(rows, size // rows), layout), kind, (rows, columns))

    def to_ggml(self) -> np.ndarray:
        """The bytes that `from_ggml` was given, as uint8 [rows, bytes of a row]."""
        return np.asarray(_restore(self))

    @functools.partial(jax.jit, static_argnames="dtype")
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense matrix. In float32 it equals GGML's exactly."""
        return _to_rows(_values(self.tiles, KINDS[self.kind]).astype(dtype), self.shape)

    @functools.partial(jax.jit, static_argnames="dtype")
    def take(self, rows: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """`dequantize(dtype)[rows]`, reading only those rows."""
        count, columns = self.shape
        in_range = jnp.clip(jnp.where(rows < 0, rows + count, rows), 0, count - 1)  # as JAX indexes

        def one(row: jax.Array) -> jax.Array:
            tile, slices = jnp.divmod(row // STRIP * (columns // SLICE), TILE_COLUMNS // SLICE)
            tiles = jnp.minimum(tile + jnp.arange(window(columns)), len(self.tiles.codes) - 1)
            (codes, terms, factors), line = self.tiles, row % STRIP
            factors = None if factors is None else factors[tiles, :, line][..., None]
            own = Tiles(codes[tiles, :, line][:, :, None], terms[tiles, line][:, None], factors)
            values = _values(own, KINDS[self.kind]).ravel()
            return (
                values
                if values.size == columns
                else lax.dynamic_slice_in_dim(values, slices * SLICE, columns)
            )

        return jax.vmap(one)(in_range.ravel()).astype(dtype).reshape(*rows.shape, columns)

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self.tiles))


def is_packed(node: object) -> TypeGuard[QuantizedWeight]:
    """As `is_leaf`, this keeps a tree's quantized weights whole."""
    return isinstance(node, QuantizedWeight)


@functools.partial(jax.jit, static_argnames="kind")
def _repack(data: jax.Array, kind: Kind) -> Tiles:
    blocks_in_row, blocks_in_tile = (
        data.shape[1] // kind.block_bytes,
        TILE_COLUMNS // kind.block_weights,
    )
    strips = jnp.pad(data, ((0, -len(data) % STRIP), (0, 0))).reshape(
        -1, STRIP, blocks_in_row, kind.block_bytes
    )
    blocks = strips.swapaxes(1, 2).reshape(-1, STRIP, kind.block_bytes)
    count = max(cdiv(len(blocks), blocks_in_tile), strip_span(blocks_in_row * kind.block_weights))
    blocks = jnp.pad(blocks, ((0, count * blocks_in_tile - len(blocks)), (0, 0), (0, 0)))
    parts = kind.unpack(blocks.reshape(-1, kind.block_bytes))

    slices = (
        parts.codes.reshape(count, blocks_in_tile, STRIP, -1, SLICE)
        .swapaxes(2, 3)
        .astype(jnp.uint16)
    )
    halves = []
    for shift, width in planes(kind):
        fields = ((slices >> shift) & ((1 << width) - 1)).reshape(count, width, -1, STRIP, SLICE)
        halves.append((fields * _place_values(width)).sum(2, jnp.uint16))
    codes = jnp.concatenate(halves, axis=1).view(jnp.int32)
    coarse = parts.coarse.reshape(count, blocks_in_tile, STRIP, kind.terms)
    if parts.fine is None:
        return Tiles(codes, coarse.transpose(0, 2, 3, 1).reshape(count, STRIP, -1), None)
    return Tiles(codes, parts.fine.reshape(count, STRIP, -1), coarse[:, 0].swapaxes(1, 2))


@jax.jit
def _restore(weight: QuantizedWeight) -> jax.Array:
    kind, (_, terms, factors) = KINDS[weight.kind], weight.tiles
    codes = _to_rows(_codes(weight.tiles, kind).astype(jnp.uint8), weight.shape).reshape(
        -1, kind.block_weights
    )

    def by_block(fields: jax.Array) -> jax.Array:
        """[tiles, blocks in a tile, rows, fields] to the file's order."""
        rows, blocks_in_row = weight.shape[0], weight.shape[1] // kind.block_weights
        strips = fields.reshape(-1, *fields.shape[2:])[: cdiv(rows, STRIP) * blocks_in_row]
        ordered = strips.reshape(-1, blocks_in_row, *fields.shape[2:]).swapaxes(1, 2)
        return ordered.reshape(-1, fields.shape[-1])[: len(codes)]

    if factors is None:
        parts = Blocks(
            codes,
            by_block(terms.reshape(len(terms), STRIP, kind.terms, -1).transpose(0, 3, 1, 2)),
            None,
        )
    else:
        parts = Blocks(codes, by_block(factors.swapaxes(1, 2)[:, None]), by_block(terms[:, None]))
    return kind.pack(parts).reshape(weight.shape[0], -1)


def _place_values(width: int) -> np.ndarray:
    """Two to the power of where in a half-word each of its slices lies.

    XLA would compute evenly spaced shifts once, then try to fuse every pair of their readers, which is slow to compile.
    """
    return 1 << np.arange(0, 16, width, dtype=np.uint16)[:, None, None]


def _codes(tiles: Tiles, kind: Kind) -> jax.Array:
    """[tiles, 16 slices, rows, 16 columns]."""
    halves = tiles.codes.view(jnp.uint16)[:, :, None]
    parts = [  # Each slice moves to the top of its half-word, and from there to the bottom.
        (halves[:, shift : shift + width] * _place_values(width)[::-1] >> 16 - width) << shift
        for shift, width in planes(kind)
    ]
    return functools.reduce(
        jnp.add, (part.reshape(len(part), -1, *part.shape[3:]) for part in parts)
    )


def _values(tiles: Tiles, kind: Kind) -> jax.Array:
    """Float32, shaped like `_codes`."""
    terms = (
        tiles.terms.reshape(*tiles.terms.shape[:2], kind.terms, -1)
        .transpose(0, 2, 3, 1)
        .astype(jnp.float32)
    )
    if tiles.factors is not None:
        terms *= tiles.factors[:, :, None].astype(jnp.float32)
    terms = jnp.repeat(terms, kind.group // SLICE, axis=2)[..., None]
    values = terms[:, 0] * (_codes(tiles, kind).astype(jnp.float32) - kind.zero)
    return values + kind.offset_sign * terms[:, 1] if kind.terms == 2 else values


def _to_rows(slices: jax.Array, shape: tuple[int, int]) -> jax.Array:
    rows, columns = shape
    strips, per_strip = cdiv(rows, STRIP), columns // SLICE
    ordered = slices.reshape(-1, STRIP, SLICE)[: strips * per_strip].reshape(
        strips, per_strip, STRIP, SLICE
    )
    return ordered.swapaxes(1, 2).reshape(-1, columns)[:rows]
