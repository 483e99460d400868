"""A packed matrix written out in 16 bits, for a product with very many rows.

A block unpacks a tile from each of four strips, and the copy engine writes them. Memory bounds it.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic import Ref, kernel, swizzled
from pallas_ops.quantized import strips
from pallas_ops.quantized.kinds import KINDS
from pallas_ops.quantized.strips import CHUNK, ROWS, WARPS
from pallas_ops.quantized.tiles import TILE_COLUMNS, Tiles
from pallas_ops.quantized.weight import QuantizedWeight


def takes(weight: QuantizedWeight) -> bool:
    rows, columns = weight.shape
    return rows % ROWS == 0 and columns % TILE_COLUMNS == 0


@functools.partial(jax.jit, static_argnames="dtype")
def expand(weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    """`weight.dequantize(dtype)`."""
    rows, columns = weight.shape

    def body(matrix: Tiles, out: Ref, staging: Ref) -> None:
        tile, band = lax.axis_index("tiles"), lax.axis_index("bands")
        tiles = jax.tree.map(lambda part: part.at[pl.ds(band * WARPS, WARPS), tile], matrix)
        chunks = strips.chunks(tiles, KINDS[weight.kind], dtype, is_exact=True)
        for index, chunk in enumerate(chunks):
            staging[:, pl.ds(index * CHUNK, CHUNK)] = chunk
        plgpu.commit_smem()
        own = pl.ds(band * ROWS, ROWS), pl.ds(tile * TILE_COLUMNS, TILE_COLUMNS)
        plgpu.copy_smem_to_gmem(staging, out.at[own])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return kernel(
        body,
        name="expand",
        out_type=jax.ShapeDtypeStruct(weight.shape, dtype),
        grid=(rows // ROWS, columns // TILE_COLUMNS),
        grid_names=("bands", "tiles"),
        scratch_types=[swizzled((ROWS, TILE_COLUMNS), dtype)],
    )(strips.by_strip(weight))
