"""The results of an elementwise function, scaled and written in fp8 both ways round.

A block takes one small tile, and many blocks share a multiprocessor. Memory bounds it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention.softmax import TILE
from pallas_ops.fused.inlining import inlined
from pallas_ops.mosaic import Ref, fetch, kernel, load, spread, swizzled

SIDE = 64  # of a tile


@functools.partial(jax.jit, static_argnums=(0, 3))
def cast(
    function: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[jax.Array],
    factors: jax.Array,
    dtype: DTypeLike,
) -> list[tuple[jax.Array, jax.Array]]:
    """Each of `function(*arrays)` times its factor, and the transpose of that.

    The first arrays are matrices. Any after them are one row or one column, which is repeated.
    """
    rows, columns = arrays[0].shape
    matrices = [array for array in arrays if array.shape == (rows, columns)]
    vectors = arrays[len(matrices) :]
    axes = [1 - vector.shape.index(1) for vector in vectors]

    def body(inputs: Any, outs: Any, inbox: Ref, outbox: Ref, arrived: Ref) -> None:
        matrices, vectors, factors = inputs
        place = tuple(pl.ds(lax.axis_index(axis) * SIDE, SIDE) for axis in ("rows", "columns"))
        for nth, matrix in enumerate(matrices):
            fetch(matrix.at[place], inbox.at[nth], arrived)
        factors = [factors[nth] for nth in range(len(outs))]
        repeated = [
            spread(load(vector.at[place[axis]], TILE.reduce(1 - axis)), (SIDE, SIDE), (axis,), TILE)
            for vector, axis in zip(vectors, axes, strict=True)
        ]
        plgpu.barrier_wait(arrived)
        values = [plgpu.load(inbox.at[nth], layout=TILE) for nth in range(len(matrices))]
        for nth, result in enumerate(inlined(function, *values, *repeated)):
            flipped = plgpu.layout_cast(result, plgpu.Layout.WGMMA_TRANSPOSED)
            outbox[nth, 0] = (result.astype(jnp.float32) * factors[nth]).astype(dtype)
            outbox.at[nth, 1].T[...] = (flipped.astype(jnp.float32) * factors[nth]).astype(dtype)
        plgpu.commit_smem()
        for nth, (codes, transposed) in enumerate(outs):
            plgpu.copy_smem_to_gmem(outbox.at[nth, 0], codes.at[place])
            plgpu.copy_smem_to_gmem(outbox.at[nth, 1], transposed.at[place[::-1]])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    both = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, columns), (columns, rows)))
    return kernel(
        body,
        name="fp8_cast",
        out_type=[[both] * len(factors)],
        grid=(rows // SIDE, columns // SIDE),
        grid_names=("rows", "columns"),
        scratch_types=[
            swizzled((len(matrices), SIDE, SIDE), arrays[0].dtype, SIDE * arrays[0].itemsize),
            swizzled((len(factors), 2, SIDE, SIDE), dtype, SIDE),
            plgpu.Barrier(num_arrivals=len(matrices)),
        ],
    )((matrices, [vector.ravel() for vector in vectors], factors))[0]
