"""A table of 16 levels, as the bytes from which PTX's `prmt` looks up four codes at once.

`prmt` picks four of the eight bytes of two words, by four 4-bit selectors. A selector from 8 up
gives its byte's sign instead, which for a byte under 128 is zero. So the magnitudes of each half of
the table take one `prmt`, which gives zeros for the codes of the other half.
"""

from typing import NamedTuple

import numpy as np

OTHER_HALF = 0x8888  # flips the top bit of four selectors


class Table(NamedTuple):
    """A code's level is `unit * (its byte of high - its byte of low)`."""

    low: int  # eight bytes, for the codes under 8
    high: int
    unit: float

    @classmethod
    def of(cls, levels: tuple[float, ...]) -> "Table":
        magnitudes = np.abs(levels)
        # With a power of four as its unit, a bfloat16 has no bit of its exponent in its low byte.
        unit = next(unit for unit in (1, 1 / 4, 1 / 16) if not (magnitudes % unit).any())
        low, high = (magnitudes / unit).astype(np.int8).view("<i8").tolist()
        return cls(low, high, unit if sum(levels[8:]) > 0 else -unit)
