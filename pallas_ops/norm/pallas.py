"""RMSNorm with the residual add, forward and backward, each in one pass over memory.

A row lives in registers: in one warp if it is narrow, or across a warpgroup if it is wide. The
memory bus bounds both kernels. The forward one has enough blocks to fill it. The backward one has
few, since each sums the gain's gradient over the rows that it visits, so the copy engine fetches
those ahead. It recomputes the RMS.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.formulas import MOST_INTERLEAVED, Interleaved
from pallas_ops.mosaic import (
    Index,
    Pipeline,
    Ref,
    filled,
    kernel,
    load,
    multiprocessors,
    spread,
    store,
    tiled,
)
from pallas_ops.precision import E5M2, fp8_scale

STAGES = 2


def width_obstacle(width: int) -> str | None:
    """A row is copied in units of 128 bytes, and must fit in one warp or divide among four."""
    if (width % 64 == 0 and width <= 4096) or (width % 256 == 0 and width <= 16384):
        return None
    return f"needs a width that is a multiple of 64 up to 4096, or of 256 up to 16384, not {width}"


class Rows(NamedTuple):
    """The rows that a warpgroup holds at once, and their layout."""

    height: int
    width: int
    layout: Any

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Rows":
        rows, width = shape
        warps = 4 if width > 1024 and width % 256 == 0 else 1
        lanes = math.gcd(32, width // (8 if width < 256 else 2 * warps))
        # If the rows do not divide evenly, fewer are taken at once and spare threads repeat them.
        lane_rows = math.gcd(32 // lanes, rows)
        warp_rows = math.gcd(4 // warps, rows // lane_rows)
        vector = math.gcd(8, width // (warps * lanes))
        return cls(
            warp_rows * lane_rows,
            width,
            tiled(warps=(warp_rows, warps), lanes=(lane_rows, lanes), vector=vector),
        )

    def at(self, array: Ref, block: Index) -> Ref:
        return array.at[pl.ds(block * self.height, self.height)]

    def read(self, memory: Ref) -> jax.Array:
        return load(memory, self.layout).astype(jnp.float32)

    def write(self, array: Ref, block: Index, values: jax.Array) -> None:
        store(self.at(array, block), values.astype(array.dtype))

    def write_in_fp8(self, scaled: list[Ref], block: Index, values: jax.Array) -> None:
        codes, scales = scaled
        scales[block] = scale = fp8_scale(jnp.abs(values).max(axis=1).max(), codes.dtype)
        self.write(codes, block, values * (1 / scale))

    def gain(self, gain: Ref) -> jax.Array:
        return spread(
            load(gain, self.layout.reduce(0)), (self.height, self.width), (1,), self.layout
        )

    def mean(self, x: jax.Array) -> jax.Array:
        return x.sum(axis=1) * (1 / self.width)

    def each(self, per_row: jax.Array) -> jax.Array:
        return spread(per_row, (self.height, self.width), (0,), self.layout)


def rms_norm(
    x: jax.Array, residual: jax.Array | None, gain: jax.Array, eps: float
) -> tuple[jax.Array, jax.Array | None, Interleaved | None]:
    """The normed sum, with a residual the sum itself, and of a few rows a copy for the matvec."""
    matrices = jax.tree.map(lambda array: array.reshape(-1, gain.size), (x, residual))
    normed, total, copy = _norm(eps, *matrices, gain.astype(jnp.float32))
    return normed.reshape(x.shape), None if total is None else total.reshape(x.shape), copy


@functools.partial(jax.jit, static_argnums=0)
def forward(
    eps: float, x: jax.Array, residual: jax.Array | None, gain: jax.Array
) -> tuple[jax.Array, jax.Array | None, Interleaved | None]:
    if 1 < len(x) <= MOST_INTERLEAVED and gain.size % 256 == 0:
        return _forward_interleaving(eps, x, residual, gain)
    rows = Rows.of(x.shape)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)

    def body(x: Ref, residual: Ref, gain: Ref, normed: Ref, total: Ref) -> None:
        block = lax.axis_index("blocks")
        values = rows.read(rows.at(x, block))
        if residual is not None:
            rounded = (values + rows.read(rows.at(residual, block))).astype(total.dtype)
            rows.write(total, block, rounded)
            values = rounded.astype(jnp.float32)
        inverse_rms = rows.each(lax.rsqrt(rows.mean(values * values) + eps))
        rows.write(normed, block, values * inverse_rms * rows.gain(gain))

    outputs = (like_x, None if residual is None else like_x)
    launch = kernel(
        body,
        name="norm_forward",
        out_type=outputs,
        grid=(len(x) // rows.height,),
        grid_names=("blocks",),
    )
    normed, total = launch(x, residual, gain)
    return normed, total, None


def _forward_interleaving(
    eps: float, x: jax.Array, residual: jax.Array | None, gain: jax.Array
) -> tuple[jax.Array, jax.Array | None, Interleaved]:
    """A block takes one row, as the slices that the matvec reads."""
    slices, _, columns = shape = Interleaved.shape_for(*x.shape)
    vector = math.gcd(8, gain.size // 128)
    layout = tiled(warps=(4, 1), lanes=(32 * vector // columns, columns // vector), vector=vector)

    def body(x: Ref, residual: Ref, gain: Ref, normed: Ref, total: Ref, copy: Ref) -> None:
        row = lax.axis_index("rows")
        values, gains = load(x.at[row], layout).astype(jnp.float32), load(gain, layout)
        if residual is not None:
            added = values + load(residual.at[row], layout).astype(jnp.float32)
            store(total.at[row], rounded := added.astype(total.dtype))
            values = rounded.astype(jnp.float32)
        mean = (values * values).sum(axis=1).sum() * (1 / gain.size)
        result = (values * lax.rsqrt(mean + eps) * gains).astype(normed.dtype)
        store(copy.at[:, row], result)
        store(normed.at[row], result)

    like_x = jax.ShapeDtypeStruct((len(x), slices, columns), x.dtype)
    outputs = like_x, None if residual is None else like_x, jax.ShapeDtypeStruct(shape, x.dtype)
    launch = kernel(
        body, name="norm_forward", out_type=outputs, grid=(len(x),), grid_names=("rows",)
    )
    normed, total, copy = launch(
        *jax.tree.map(lambda one: one.reshape(*one.shape[:-1], slices, -1), (x, residual, gain))
    )
    total = None if total is None else total.reshape(x.shape)
    return normed.reshape(x.shape), total, Interleaved(copy)


@functools.partial(jax.jit, static_argnames=("eps", "in_fp8"))
def backward(
    eps: float,
    total: jax.Array,
    gain: jax.Array,
    d_normed: jax.Array,
    d_total: jax.Array | None,
    in_fp8: bool = False,
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """The gradients of the sum and the gain. If asked, the first in e5m2 with its scales."""
    rows = Rows.of(total.shape)
    blocks = len(total) // rows.height
    resident = 3 if rows.width <= 4096 else 2  # the blocks whose registers fit a multiprocessor
    workers = min(blocks, resident * multiprocessors())
    streamed = [total, d_normed] if d_total is None else [total, d_normed, d_total]

    def body(
        streamed: list[Ref], gain: Ref, dx: Ref, d_gains: Ref, dx8: list[Ref], pipeline: Pipeline
    ) -> None:
        worker = lax.axis_index("workers")
        steps = lax.div(blocks - worker + workers - 1, workers)

        def sources(step: Index) -> list[Ref]:
            return [rows.at(array, step * workers + worker) for array in streamed]

        def visit(step: jax.Array, wait: Callable[[], list[Ref]], d_gain: jax.Array) -> jax.Array:
            buffers = wait()
            values, upstream = map(rows.read, buffers[:2])
            inverse_rms = lax.rsqrt(rows.mean(values * values) + eps)
            weighted = upstream * rows.gain(gain)
            along = rows.mean(weighted * values) * inverse_rms * inverse_rms
            gradient = (weighted - values * rows.each(along)) * rows.each(inverse_rms)
            if d_total is not None:
                gradient += rows.read(buffers[2])
            rows.write(dx, step * workers + worker, gradient)
            if in_fp8:
                rows.write_in_fp8(dx8, step * workers + worker, gradient)
            return d_gain + upstream * values * rows.each(inverse_rms)

        zeros = filled((rows.height, rows.width), 0, rows.layout)
        rows.write(d_gains, worker, pipeline.loop(steps, sources, visit, zeros))

    buffer = plgpu.SMEM((STAGES, rows.height, rows.width), total.dtype)
    scaled = jax.ShapeDtypeStruct(total.shape, E5M2), jax.ShapeDtypeStruct((blocks,), jnp.float32)
    dx, d_gains, dx8 = kernel(
        body,
        name="norm_backward",
        out_type=(
            jax.ShapeDtypeStruct(total.shape, total.dtype),
            jax.ShapeDtypeStruct((workers * rows.height, rows.width), jnp.float32),
            [*scaled] if in_fp8 else [],
        ),
        grid=(workers,),
        grid_names=("workers",),
        scratch_types=[Pipeline.allocate([buffer] * len(streamed))],
    )(streamed, gain)
    return dx, d_gains.sum(axis=0), dx8


def _forward_saving(
    eps: float, x: jax.Array, residual: jax.Array | None, gain: jax.Array
) -> tuple[Any, Any]:
    normed, total, copy = forward(eps, x, residual, gain)
    return (normed, total, copy), (x if total is None else total, gain)


def _pullback(
    eps: float, saved: tuple[jax.Array, jax.Array], cotangents: Any
) -> tuple[jax.Array | None, ...]:
    dx, d_gain, _ = backward(eps, *saved, *cotangents[:2])
    return dx, None if cotangents[1] is None else dx, d_gain


_norm = jax.custom_vjp(forward, nondiff_argnums=(0,))
_norm.defvjp(_forward_saving, _pullback)
