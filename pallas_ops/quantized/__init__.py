"""Matrix products with GGML-quantized weights."""

import dataclasses
from typing import ClassVar

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_ops.precision import dense_matmul


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """A [rows, columns] matrix in one of GGML's block types. Its array leaves are private."""

    KINDS: ClassVar = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")

    blocks: jax.Array
    values: jax.Array
    kind: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_ggml(cls, data: np.ndarray | bytes, kind: str, shape: tuple[int, int]) -> "QuantizedWeight":
        blocks = (np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data)).reshape(shape[0], -1)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
        return cls(jnp.asarray(blocks), jnp.asarray(values), kind, (int(shape[0]), int(shape[1])))

    def to_ggml(self) -> np.ndarray:
        """The bytes that `from_ggml` was given, as uint8 [rows, bytes of a row]."""
        return np.asarray(self.blocks)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return self.values.astype(dtype)

    def take(self, rows: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return self.values[rows].astype(dtype)

    @property
    def nbytes(self) -> int:
        return self.blocks.size


def quantized_matmul(x: jax.Array, weight: QuantizedWeight, *, implementation: str = "auto") -> jax.Array:
    return dense_matmul(x, jax.lax.stop_gradient(weight.dequantize(x.dtype)))
