"""A quantized matrix, repacked without loss for the tensor cores. `tiles.py` has the layout."""

import dataclasses
import functools
import math
from typing import ClassVar, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_ops.quantized import tiles as tiling
from pallas_ops.quantized.kinds import KINDS
from pallas_ops.quantized.tiles import SLICE, STRIP, TILE_COLUMNS, TILE_SLICES, Tiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """A frozen [rows, columns] matrix in a GGML block type, or a stack [experts, rows, columns].

    It is a pytree with private leaves. A stack's rows are padded with zeros to whole tiles, so that
    the grouped kernels find every strip at the start of one.
    """

    KINDS: ClassVar[tuple[str, ...]] = tuple(KINDS)

    tiles: Tiles
    kind: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_ggml(
        cls, data: np.ndarray | jax.Array | bytes, kind: str, shape: tuple[int, ...]
    ) -> "QuantizedWeight":
        """Repack a tensor's bytes, as they stand in a GGUF file, on the default device."""
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is not one of the packed types: {', '.join(KINDS)}")
        layout = KINDS[kind]
        shape = tuple(map(int, shape))
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if len(shape) not in (2, 3) or min(shape) < 1 or columns % layout.block_weights:
            raise ValueError(
                f"a {kind} matrix needs columns in multiples of {layout.block_weights}, not {shape}"
            )
        array = data if isinstance(data, np.ndarray | jax.Array) else np.frombuffer(data, np.uint8)
        size = layout.file_bytes((rows, columns))
        if array.dtype != np.uint8 or array.size != size:
            raise ValueError(
                f"a {kind} matrix of {shape} is {size} uint8 values, "
                f"not {array.size} of {array.dtype}"
            )
        row_bytes = layout.file_bytes((1, _stored_columns(shape)))
        return cls(tiling.from_file(array.reshape(rows, -1), layout, row_bytes), kind, shape)

    def to_ggml(self) -> np.ndarray:
        """The bytes that `from_ggml` was given, as uint8 [..., rows, bytes of a row]."""
        data = tiling.to_file(self.tiles, KINDS[self.kind], self.matrix.shape)
        row_bytes = KINDS[self.kind].file_bytes((1, self.shape[-1]))
        return np.asarray(data[:, :row_bytes]).reshape(*self.shape[:-1], -1)

    @property
    def padded(self) -> "QuantizedWeight":
        """With a stack's padding as columns of its own. Nothing is copied."""
        return dataclasses.replace(self, shape=(*self.shape[:-1], _stored_columns(self.shape)))

    @property
    def matrix(self) -> "QuantizedWeight":
        """A stack's padded matrices, one above the other. Nothing is copied."""
        *rows, columns = self.padded.shape
        return dataclasses.replace(self, shape=(math.prod(rows), columns))

    @functools.partial(jax.jit, static_argnames="dtype")
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense matrix. In float32 it equals GGML's exactly."""
        values = tiling.values(self.tiles, KINDS[self.kind]).astype(dtype)
        return tiling.to_rows(values, self.matrix.shape)[:, : self.shape[-1]].reshape(self.shape)

    @functools.partial(jax.jit, static_argnames="dtype")
    def take(self, rows: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """`dequantize(dtype)[rows]`, reading only those rows, or of a stack those matrices."""
        count, columns = self.shape[0], self.shape[-1]
        in_range = jnp.clip(jnp.where(rows < 0, rows + count, rows), 0, count - 1)  # as JAX indexes
        if len(self.shape) == 3:
            own_rows = in_range[..., None] * self.shape[1] + jnp.arange(self.shape[1])
            return self.matrix.take(own_rows, dtype)[..., :columns]

        def one(row: jax.Array) -> jax.Array:
            tile, first_slice = jnp.divmod(row // STRIP * (columns // SLICE), TILE_SLICES)
            codes, terms, factors = self.tiles
            tiles = jnp.minimum(tile + jnp.arange(tiling.window(columns)), len(codes) - 1)
            line = row % STRIP
            own = Tiles(  # as tiles of one row
                codes[tiles, :, line][:, :, None],
                terms[tiles, line][:, None],
                None if factors is None else factors[tiles, :, line][..., None],
            )
            values = tiling.gathered_values(own, KINDS[self.kind]).ravel()
            start = 0 if values.size == columns else first_slice * SLICE
            return lax.dynamic_slice_in_dim(values, start, columns)

        return jax.vmap(one)(in_range.ravel()).astype(dtype).reshape(*rows.shape, columns)

    @jax.jit
    def bound(self) -> jax.Array:
        """No weight has a larger magnitude."""
        return tiling.bound(self.tiles, KINDS[self.kind])

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self.tiles))


def _stored_columns(shape: tuple[int, ...]) -> int:
    return shape[-1] + (-shape[-1] % TILE_COLUMNS if len(shape) == 3 else 0)


def is_packed(node: object) -> TypeGuard[QuantizedWeight]:
    """As `is_leaf`, this keeps a tree's quantized weights whole."""
    return isinstance(node, QuantizedWeight)
