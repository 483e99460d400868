"""GGML's block types, each described once: by a few numbers, and by where its fields lie.

Every type stores `weight = scale * level + offset`, with one scale and offset for a group of
weights. A code's level is `step * code - zero`, or comes from a table of 16. In a K-quant, which
here is any type with blocks of 256, the scale and the offset are each a *coarse* float for the
block times a *fine* integer for the group.
"""

import math
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp

from pallas_ops.quantized.fields import (
    Affine,
    Bits,
    Codebook,
    Exponent,
    Field,
    Joined,
    Ones,
    Signs,
    SixBitScales,
    Trits,
    Words,
)


class Blocks(NamedTuple):
    """Blocks with their fields pulled apart."""

    codes: jax.Array  # uint8 [blocks, weights]
    coarse: jax.Array  # 16-bit floats [blocks, terms]: the scale, then the offset if there is one
    fine: jax.Array | None  # int8 [blocks, terms * groups]: the scales, then the offsets


class Kind(NamedTuple):
    block_bytes: int
    bits: int  # of a code, on the device
    codes: Field
    coarse: Field
    fine: Field | None = None
    zero: int = 0
    step: int = 1  # or 2
    levels: tuple[float, ...] = ()  # the first eight have one sign, and the last eight the other
    coarse_dtype: Any = jnp.float16

    @property
    def block_weights(self) -> int:
        return self.codes.count

    @property
    def terms(self) -> int:
        """1 for a scale alone, and 2 with an offset."""
        return self.coarse.count

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        return self.block_weights // (self.fine.count // self.terms if self.fine else 1)

    @property
    def is_k_quant(self) -> bool:
        return self.fine is not None

    @property
    def offset_sign(self) -> int:
        return -1 if self.is_k_quant else 1

    @property
    def growth(self) -> float:
        """A matrix's bytes on the device, over its bytes in a file."""
        scales = 2 * self.terms + (self.fine.count if self.fine else 0)
        return (self.block_weights * self.bits // 8 + scales) / self.block_bytes

    def file_bytes(self, shape: tuple[int, int]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes

    def unpack(self, blocks: jax.Array) -> Blocks:
        """Read uint8 [blocks, block_bytes]."""
        coarse = self.coarse.read(blocks).view(self.coarse_dtype)
        fine = self.fine.read(blocks).view(jnp.int8) if self.fine else None
        return Blocks(self.codes.read(blocks), coarse, fine)

    def pack(self, parts: Blocks) -> jax.Array:
        """The inverse of `unpack`."""
        blocks = jnp.zeros((len(parts.codes), self.block_bytes), jnp.uint8)
        blocks = self.codes.write(blocks, parts.codes)
        if self.fine and parts.fine is not None:
            blocks = self.fine.write(blocks, parts.fine.view(jnp.uint8))
        return self.coarse.write(blocks, parts.coarse.view(jnp.uint16))


def _halves(start: int, count: int = 1) -> Words:
    return Words(start, count, stride=2, shifts=(0,), width=16)


def _iq(block_bytes: int, codes: Codebook, scales: Field, coarse: Field | None = None) -> Kind:
    """A codebook's type. Its fine scales are the odd numbers."""
    fine = Affine(scales, times=2, plus=1)
    return Kind(block_bytes, 4, codes, coarse or _halves(0), fine, levels=codes.levels)


_SEVENS = (0, 7, 14, 21)
_THREES = (0, 3, 6, 9)
_IQ4_LEVELS = gguf.quants.IQ4_NL.kvalues
_IQ1_M_NIBBLES = [Words(start, 1, 2, (12,), 4) for start in (48, 50, 52, 54)]

KINDS = {
    "Q4_0": Kind(18, 4, Bits(2, 32, 4, run=16), _halves(0), zero=8),
    "Q4_1": Kind(20, 4, Bits(4, 32, 4, run=16), _halves(0, 2)),
    "Q5_0": Kind(22, 5, Joined(Bits(6, 32, 4, run=16), Bits(2, 32, 1)), _halves(0), zero=16),
    "Q5_1": Kind(24, 5, Joined(Bits(8, 32, 4, run=16), Bits(4, 32, 1)), _halves(0, 2)),
    "Q8_0": Kind(34, 8, Affine(Bits(2, 32, 8, run=32), plus=128), _halves(0), zero=128),
    "Q2_K": Kind(84, 2, Bits(16, 256, 2, run=32), _halves(80, 2), Bits(0, 32, 4, run=16)),
    "Q3_K": Kind(
        110,
        bits=3,
        codes=Joined(Bits(32, 256, 2, run=32), Bits(0, 256, 1, run=32)),
        coarse=_halves(108),
        fine=Affine(Joined(Bits(96, 16, 4, run=8), Bits(104, 16, 2, run=4)), plus=-32),
        zero=4,
    ),
    "Q4_K": Kind(144, 4, Bits(16, 256, 4, run=32), _halves(0, 2), SixBitScales(4)),
    "Q5_K": Kind(
        176,
        bits=5,
        codes=Joined(Bits(48, 256, 4, run=32), Bits(16, 256, 1, run=32)),
        coarse=_halves(0, 2),
        fine=SixBitScales(4),
    ),
    "Q6_K": Kind(
        210,
        bits=6,
        codes=Joined(Bits(0, 256, 4, run=64), Bits(128, 256, 2, run=32)),
        coarse=_halves(208),
        fine=Bits(192, 16, 8),
        zero=32,
    ),
    "MXFP4": Kind(
        17,
        bits=4,
        codes=Bits(1, 32, 4, run=16),
        coarse=Exponent(Bits(0, 1, 8)),
        levels=gguf.quants.MXFP4.kvalues,
        coarse_dtype=jnp.bfloat16,
    ),
    "IQ4_NL": Kind(18, 4, Bits(2, 32, 4, run=16), _halves(0), levels=_IQ4_LEVELS),
    "IQ4_XS": Kind(
        136,
        bits=4,
        codes=Bits(8, 256, 4, run=16),
        coarse=_halves(0),
        fine=Affine(Joined(Bits(4, 8, 4), Bits(2, 8, 2)), plus=-32),
        levels=_IQ4_LEVELS,
    ),
    "IQ3_S": _iq(
        110,
        Codebook("IQ3_S", Joined(Bits(2, 64, 8), Bits(66, 64, 1)), Bits(74, 256, 1)),
        scales=Bits(106, 8, 4),
    )._replace(levels=(), step=2, zero=15),  # The odd numbers up to 15 need no table.
    "IQ3_XXS": _iq(
        98,
        Codebook("IQ3_XXS", Bits(2, 64, 8), Signs(Words(66, 8, 4, _SEVENS, 7)), unit=1 / 4),
        scales=Words(66, 8, 4, (28,), 4),
    ),
    "IQ2_S": _iq(
        82,
        Codebook("IQ2_S", Joined(Bits(2, 32, 8), Bits(66, 32, 2)), Bits(34, 256, 1), unit=1 / 8),
        scales=Bits(74, 16, 4),
    ),
    "IQ2_XS": _iq(
        74,
        Codebook("IQ2_XS", Words(2, 32, 2, (0,), 9), Signs(Words(2, 32, 2, (9,), 7)), unit=1 / 8),
        scales=Bits(66, 16, 4),
    ),
    "IQ2_XXS": _iq(
        66,
        Codebook(
            "IQ2_XXS",
            index=Words(2, 8, 8, (0, 8, 16, 24), 8),
            signs=Signs(Words(6, 8, 8, _SEVENS, 7)),
            unit=1 / 8,
        ),
        scales=Words(6, 8, 8, (28,), 4),
    ),
    "IQ1_M": _iq(
        56,
        Codebook(
            "IQ1_M",
            index=Joined(Bits(0, 32, 8), Words(32, 16, 1, (0, 4), 3)),
            signs=Words(32, 16, 1, (3, 7), 1),
        ),
        scales=Words(48, 4, 2, _THREES, 3),
        coarse=Joined(Joined(*_IQ1_M_NIBBLES[:2]), Joined(*_IQ1_M_NIBBLES[2:])),
    ),
    "IQ1_S": _iq(
        50,
        Codebook(
            "IQ1_S",
            index=Joined(Bits(2, 32, 8), Words(34, 8, 2, _THREES, 3)),
            signs=Words(34, 8, 2, (15,), 1),
        ),
        scales=Words(34, 8, 2, (12,), 3),
    ),
    "TQ2_0": Kind(66, 2, Bits(0, 256, 2, run=32), _halves(64), Ones(8), zero=1),
    "TQ1_0": Kind(
        54, 2, Trits(((0, 32, 5), (32, 16, 5), (48, 4, 4))), _halves(52), Ones(8), zero=1
    ),
}
