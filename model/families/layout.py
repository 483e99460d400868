"""How a file's tensor differs from the parameter that it holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Encoding(NamedTuple):
    """A function of each value that a file stores in its place, and the inverse."""

    encode: Callable[[np.ndarray], np.ndarray]
    decode: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Layout:
    """One that only moves rows also serves for packed blocks, given as [rows, bytes]."""

    rows: np.ndarray | None = None  # for each of the file's rows, the model's row that it holds
    columns: np.ndarray | None = None
    encoding: Encoding | None = None
    depthwise: bool = False  # PyTorch gives a convolution the shape [channels, 1, taps].
    float32: bool = False  # The format's readers take no other type, though it is a matrix.

    def file_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], 1, shape[1]) if self.depthwise else shape

    def to_file(self, values: np.ndarray) -> np.ndarray:
        if self.rows is not None:
            values = values[self.rows]
        if self.columns is not None:
            values = values.take(self.columns, axis=1)
        if self.encoding:
            values = self.encoding.encode(values.astype(np.float32))
        return values[:, None] if self.depthwise else values

    def from_file(self, values: np.ndarray) -> np.ndarray:
        if self.rows is not None:
            values = values[np.argsort(self.rows)]
        if self.columns is not None:
            values = values.take(np.argsort(self.columns), axis=1)
        if self.encoding:
            values = self.encoding.decode(values.astype(np.float32))
        return values[:, 0] if self.depthwise else values
