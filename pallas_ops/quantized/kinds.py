"""GGML's block types, each described by a few numbers and the place of its fields in a block.

Every type stores `weight = scale * (code - zero) + offset`, with one scale and offset for a group of weights.
In a K-quant each of those is a float16 for 256 weights times a small integer for the group.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Field(NamedTuple):
    """Equal bit fields, `width` bits each, of `values` consecutive numbers, that start at byte `start` of a block.

    Each run of `run` bytes holds `run` values in its lowest bits, the next `run` values above those, and so on.
    """

    start: int
    values: int
    width: int
    run: int

    def read(self, blocks: jax.Array) -> jax.Array:
        runs = blocks[:, self.start : self.start + self.values * self.width // 8].reshape(
            len(blocks), -1, 1, self.run
        )
        return (runs >> self._shifts & (1 << self.width) - 1).reshape(len(blocks), self.values)

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        fields = (values & (1 << self.width) - 1).reshape(
            len(blocks), -1, 8 // self.width, self.run
        )
        packed = (fields << self._shifts).sum(axis=2, dtype=jnp.uint8).reshape(len(blocks), -1)
        return blocks.at[:, self.start : self.start + packed.shape[1]].set(packed)

    @property
    def _shifts(self) -> jax.Array:
        return jnp.arange(0, 8, self.width, dtype=jnp.uint8)[:, None]


class Blocks(NamedTuple):
    """Blocks with their fields pulled apart."""

    codes: jax.Array  # uint8 [blocks, weights]
    coarse: jax.Array  # float16 [blocks, terms]: the scale, then the offset if the type has one
    fine: (
        jax.Array | None
    )  # int8 [blocks, 16]: a K-quant's multipliers, of its scales and then of its offsets


class Kind(NamedTuple):
    block_bytes: int
    code_fields: tuple[Field, ...]  # the low bits, then the high bits
    zero: int = 0
    terms: int = 1  # 2 with an offset
    group: int = 32
    coarse_start: int = 0
    fine_start: int | None = None

    @property
    def block_weights(self) -> int:
        return self.code_fields[0].values

    @property
    def bits(self) -> int:
        return sum(field.width for field in self.code_fields)

    @property
    def is_k_quant(self) -> bool:
        return self.fine_start is not None

    @property
    def offset_sign(self) -> int:
        return -1 if self.is_k_quant else 1

    def unpack(self, blocks: jax.Array) -> Blocks:
        """Read uint8 [blocks, block_bytes]."""
        low, *high = (field.read(blocks) for field in self.code_fields)
        codes = (low | high[0] << 4 if high else low) ^ self._sign_bit
        halves = blocks[:, self.coarse_start : self.coarse_start + 2 * self.terms].reshape(
            -1, self.terms, 2
        )
        fine = None
        if self.fine_start is not None:
            stored = blocks[:, self.fine_start : self.fine_start + self._fine_bytes]
            fine = (_unpack_six_bits(stored) if self.terms == 2 else stored).view(jnp.int8)
        return Blocks(codes, jax.lax.bitcast_convert_type(halves, jnp.float16), fine)

    def pack(self, parts: Blocks) -> jax.Array:
        """The inverse of `unpack`."""
        blocks, codes = (
            jnp.zeros((len(parts.codes), self.block_bytes), jnp.uint8),
            parts.codes ^ self._sign_bit,
        )
        for field, shift in zip(self.code_fields, (0, 4), strict=False):
            blocks = field.write(blocks, codes >> shift)
        blocks = blocks.at[:, self.coarse_start : self.coarse_start + 2 * self.terms].set(
            parts.coarse.view(jnp.uint8)
        )
        if self.fine_start is not None and parts.fine is not None:
            fine = parts.fine.view(jnp.uint8)
            stored = _pack_six_bits(fine) if self.terms == 2 else fine
            blocks = blocks.at[:, self.fine_start : self.fine_start + self._fine_bytes].set(stored)
        return blocks

    def file_bytes(self, shape: tuple[int, int]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes

    @property
    def _sign_bit(self) -> int:
        """Q8_0's codes are signed bytes. Flipping this bit makes them count up from `zero`, like all the others."""
        return 128 if self.bits == 8 else 0

    @property
    def _fine_bytes(self) -> int:
        return 12 if self.terms == 2 else 16


def _unpack_six_bits(stored: jax.Array) -> jax.Array:
    """12 bytes to 8 scales and 8 offsets. The first four of each are whole; the others are split 4 + 2."""
    scales, offsets, rest = jnp.split(stored, 3, axis=1)
    return jnp.hstack(
        [scales & 63, rest & 15 | scales >> 6 << 4, offsets & 63, rest >> 4 | offsets >> 6 << 4]
    )


def _pack_six_bits(fine: jax.Array) -> jax.Array:
    scales, late_scales, offsets, late_offsets = jnp.split(fine, 4, axis=1)
    rest = late_scales & 15 | late_offsets << 4
    return jnp.hstack([scales | late_scales >> 4 << 6, offsets | late_offsets >> 4 << 6, rest])


KINDS = {
    "Q4_0": Kind(18, (Field(2, 32, 4, 16),), zero=8),
    "Q4_1": Kind(20, (Field(4, 32, 4, 16),), terms=2),
    "Q5_0": Kind(22, (Field(6, 32, 4, 16), Field(2, 32, 1, 1)), zero=16),
    "Q5_1": Kind(24, (Field(8, 32, 4, 16), Field(4, 32, 1, 1)), terms=2),
    "Q8_0": Kind(34, (Field(2, 32, 8, 32),), zero=128),
    "Q4_K": Kind(144, (Field(16, 256, 4, 32),), terms=2, fine_start=4),
    "Q5_K": Kind(176, (Field(48, 256, 4, 32), Field(16, 256, 1, 32)), terms=2, fine_start=4),
    "Q6_K": Kind(
        210,
        (Field(0, 256, 4, 64), Field(128, 256, 2, 32)),
        zero=32,
        group=16,
        coarse_start=208,
        fine_start=192,
    ),
}
