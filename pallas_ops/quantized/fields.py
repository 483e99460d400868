"""The ways in which GGML lays numbers out in a block. `kinds.py` composes each type from these.

A field reads uint8 [blocks, bytes] as [blocks, its values]. It writes values into blocks in which
its own bits are still zero.
"""

from dataclasses import dataclass
from typing import Protocol

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Field(Protocol):
    @property
    def count(self) -> int:
        """How many values a block has."""

    def read(self, blocks: jax.Array) -> jax.Array: ...

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array: ...


@dataclass(frozen=True)
class Bits:
    """`count` numbers of `width` bits, which fill the bytes from `start` on.

    Each run of `run` bytes holds `run` numbers in its lowest bits, the next `run` above those, and
    so on.
    """

    start: int
    count: int
    width: int
    run: int = 1

    def read(self, blocks: jax.Array) -> jax.Array:
        stored = blocks[:, self.start : self.start + self.count * self.width // 8]
        runs = stored.reshape(len(blocks), -1, 1, self.run)
        return _low_bits(runs >> self._shifts, self.width).reshape(len(blocks), self.count)

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        runs = _low_bits(values, self.width).reshape(len(blocks), -1, 8 // self.width, self.run)
        return _put(blocks, (runs << self._shifts).sum(axis=2, dtype=jnp.uint8), self.start)

    @property
    def _shifts(self) -> jax.Array:
        return jnp.arange(0, 8, self.width, dtype=jnp.uint8)[:, None]


@dataclass(frozen=True)
class Words:
    """Numbers of `width` bits, at each of `shifts` in `words` words, `stride` bytes apart."""

    start: int
    words: int
    stride: int
    shifts: tuple[int, ...]
    width: int

    @property
    def count(self) -> int:
        return self.words * len(self.shifts)

    def read(self, blocks: jax.Array) -> jax.Array:
        columns = (blocks[:, self.start + at :: self.stride][:, : self.words] for at in self._bytes)
        words = sum(column.astype(jnp.uint32) << 8 * at for at, column in enumerate(columns))
        values = _low_bits(
            jnp.expand_dims(words, 2) >> np.array(self.shifts, np.uint32), self.width
        )
        return values.reshape(len(blocks), self.count).astype(_unsigned(self.width))

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        by_word = values.astype(jnp.uint32).reshape(len(blocks), self.words, -1)
        words = (_low_bits(by_word, self.width) << np.array(self.shifts, np.uint32)).sum(axis=2)
        for at in self._bytes:
            blocks = _put(blocks, words >> 8 * at, self.start + at, self.stride)
        return blocks

    @property
    def _bytes(self) -> range:
        return range((max(self.shifts) + self.width + 7) // 8)


@dataclass(frozen=True)
class Joined:
    """Numbers whose low and high bits lie apart."""

    low: "Bits | Words | Joined"
    high: "Bits | Words | Joined"

    @property
    def count(self) -> int:
        return self.low.count

    @property
    def width(self) -> int:
        return self.low.width + self.high.width

    def read(self, blocks: jax.Array) -> jax.Array:
        high = self.high.read(blocks).astype(_unsigned(self.width))
        return self.low.read(blocks) | high << self.low.width

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        return self.high.write(self.low.write(blocks, values), values >> self.low.width)


@dataclass(frozen=True)
class Affine:
    """Bytes that are `times` what is stored, `plus` a number, modulo 256."""

    stored: Field
    times: int = 1
    plus: int = 0

    @property
    def count(self) -> int:
        return self.stored.count

    def read(self, blocks: jax.Array) -> jax.Array:
        return self.stored.read(blocks) * self.times + self.plus % 256

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        return self.stored.write(blocks, (values - self.plus % 256) // self.times)


@dataclass(frozen=True)
class SixBitScales:
    """8 scales and 8 offsets in 12 bytes. The first four of each are whole; the rest are split."""

    start: int
    count: int = 16

    def read(self, blocks: jax.Array) -> jax.Array:
        scales, offsets, rest = jnp.split(blocks[:, self.start : self.start + 12], 3, axis=1)
        late_scales = rest & 15 | scales >> 6 << 4
        late_offsets = rest >> 4 | offsets >> 6 << 4
        return jnp.hstack([scales & 63, late_scales, offsets & 63, late_offsets])

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        scales, late_scales, offsets, late_offsets = jnp.split(values, 4, axis=1)
        rest = late_scales & 15 | late_offsets << 4
        stored = [scales | late_scales >> 4 << 6, offsets | late_offsets >> 4 << 6, rest]
        return _put(blocks, jnp.hstack(stored), self.start)


@dataclass(frozen=True)
class Exponent:
    """A byte e, read as the bits of the bfloat16 2 ** (e - 128). Two of those are subnormal."""

    stored: Field
    count: int = 1

    def read(self, blocks: jax.Array) -> jax.Array:
        exponent = self.stored.read(blocks).astype(jnp.uint16)
        return jnp.where(exponent < 2, (exponent + 1) << 5, (exponent - 1) << 7)

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        return self.stored.write(blocks, jnp.where(values < 128, values >> 6, (values >> 7) + 1))


@dataclass(frozen=True)
class Ones:
    """Ones, in place of what a type does not store."""

    count: int

    def read(self, blocks: jax.Array) -> jax.Array:
        return jnp.ones((len(blocks), self.count), jnp.uint8)

    def write(self, blocks: jax.Array, _: jax.Array) -> jax.Array:
        return blocks


@dataclass(frozen=True)
class Trits:
    """Digits in base 3. A byte is a fraction of 256, and they are its first digits."""

    runs: tuple[tuple[int, int, int], ...]  # the start, the bytes, and the digits in each byte

    @property
    def count(self) -> int:
        return sum(size * digits for _, size, digits in self.runs)

    def read(self, blocks: jax.Array) -> jax.Array:
        fractions = [
            blocks[:, start : start + size] * 3**digit
            for start, size, digits in self.runs
            for digit in range(digits)
        ]
        return (jnp.hstack(fractions).astype(jnp.uint16) * 3 >> 8).astype(jnp.uint8)

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        for start, size, digits in self.runs:
            run, values = jnp.split(values, [size * digits], axis=1)
            place_values = 3 ** np.arange(4, 4 - digits, -1)[:, None]
            number = (run.reshape(-1, digits, size) * place_values).sum(axis=1)
            blocks = _put(blocks, (number * 256 + 242) // 243, start)
        return blocks


@dataclass(frozen=True)
class Signs:
    """A sign bit for each weight, stored as seven of every eight. The last makes their sum even."""

    sevens: Field
    count: int = 256

    def read(self, blocks: jax.Array) -> jax.Array:
        sevens = self.sevens.read(blocks)
        return Bits(0, self.count, 1).read(sevens | lax.population_count(sevens) << 7)

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        eights = jnp.zeros((len(blocks), self.sevens.count), jnp.uint8)
        return self.sevens.write(blocks, Bits(0, self.count, 1).write(eights, values))


@dataclass(frozen=True)
class Codebook:
    """The codes of an IQ type, which stores 4 or 8 weights as an index into a codebook, and signs.

    A weight can take at most 16 levels, so each is read as a 4-bit code of its own. The codebooks
    are the gguf package's.
    """

    name: str
    index: Field
    signs: Field
    unit: float = 1  # what the codebook's numbers are multiplied by
    count: int = 256

    @property
    def levels(self) -> tuple[float, ...]:
        """What each code stands for, in ascending order. The negative ones end at code 7."""
        used = np.sort(self._signed, axis=None)
        return tuple(np.pad(used, 8 - len(used) // 2).tolist())

    def read(self, blocks: jax.Array) -> jax.Array:
        digits = jnp.asarray(self._entries)[self.index.read(blocks)].reshape(len(blocks), -1)
        signs = jnp.repeat(self.signs.read(blocks), self.count // self.signs.count, axis=1)
        return jnp.asarray(self._codes.ravel())[signs * self._codes.shape[1] + digits]

    def write(self, blocks: jax.Array, values: jax.Array) -> jax.Array:
        base = self._codes.shape[1]
        places = np.zeros(16, np.int32)
        places[self._codes.ravel()] = np.arange(self._codes.size)
        signs, digits = jnp.divmod(jnp.asarray(places)[values], base)
        # An entry's digits spell a number, which is looked up to find the entry.
        place_values = base ** np.arange(self._entries.shape[1])
        indices = np.zeros(base * place_values[-1], np.uint16)
        indices[self._entries @ place_values] = np.arange(len(self._entries))
        numbers = (digits.reshape(len(blocks), self.index.count, -1) * place_values).sum(axis=2)
        blocks = self.index.write(blocks, jnp.asarray(indices)[numbers])
        return self.signs.write(blocks, signs[:, :: self.count // self.signs.count])

    @property
    def _entries(self) -> np.ndarray:
        """[entries, weights of one], as digits: each number's rank among the codebook's."""
        codebook = getattr(gguf.quants, self.name)
        codebook.init_grid()
        return np.searchsorted(codebook.grid_map, codebook.grid[0, 0]).astype(np.uint8)

    @property
    def _signed(self) -> np.ndarray:
        """The level of each [sign bit, digit]. In IQ1 the sign is that of a small shift."""
        codebook = getattr(gguf.quants, self.name)
        numbers = np.array(codebook.grid_map) * self.unit
        signs = np.array([[1], [-1]])
        return numbers + signs * codebook.delta if hasattr(codebook, "delta") else signs * numbers

    @property
    def _codes(self) -> np.ndarray:
        """The code of each [sign bit, digit]."""
        return (self._signed[..., None] == self.levels).argmax(axis=2).astype(np.uint8)


def _low_bits(values: jax.Array, width: int) -> jax.Array:
    return values & (1 << width) - 1


def _unsigned(width: int) -> np.dtype:
    return np.min_scalar_type((1 << width) - 1)


def _put(blocks: jax.Array, stored: jax.Array, start: int, stride: int = 1) -> jax.Array:
    """OR the low bytes of `stored` into every `stride`th byte of the blocks, from `start` on."""
    stored = stored.astype(jnp.uint8).reshape(len(blocks), -1)
    after = blocks.shape[1] - start - (stored.shape[1] - 1) * stride - 1
    return blocks | lax.pad(stored, np.uint8(0), [(0, 0, 0), (start, after, stride - 1)])
