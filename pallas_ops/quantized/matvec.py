"""Up to eight vectors times several quantized matrices, in one kernel.

A block takes one strip of 16 rows of one matrix. Each of its warpgroups copies its share of the strip into a ring in
shared memory, four tiles a step, and each warp multiplies one tile (`products.py`). The warps' sums meet at the end.
That takes under two instructions a weight, so memory bounds the speed, or for a small matrix the launch.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import Index, Ref, fetch, filled, kernel, load, store, tiled
from pallas_ops.quantized.kinds import KINDS
from pallas_ops.quantized.products import SUMS, add_products, by_vector, load_operands
from pallas_ops.quantized.ptx import FRAGMENT
from pallas_ops.quantized.tiles import (
    SLICE,
    STEP_TILES,
    STRIP,
    TILE_COLUMNS,
    TILE_SLICES,
    Tiles,
    strip_span,
)
from pallas_ops.quantized.weight import QuantizedWeight

STAGES = 2
MANY_STRIPS = 600  # Fewer than this do not fill the card unless each has two warpgroups.


@jax.jit
def matvec(x: jax.Array, weights: tuple[QuantizedWeight, ...]) -> list[jax.Array]:
    """x [vectors, columns] times the transpose of each weight."""
    (used, columns), dtype = x.shape, x.dtype
    count, strips = (
        pl.next_power_of_2(used),
        [pl.cdiv(weight.shape[0], STRIP) for weight in weights],
    )
    span = strip_span(columns)
    warpgroups = math.gcd(span // STEP_TILES, 1 if sum(strips) > MANY_STRIPS else 2)
    steps = span // (STEP_TILES * warpgroups)
    stages = min(STAGES, steps)
    x, margin = _aligned(jnp.pad(x, ((0, count - used), (0, 0))), span)

    def multiply(
        x: Ref, weight: QuantizedWeight, strip: jax.Array, smem: Tiles, arrived: Ref
    ) -> jax.Array:
        me, first_slice = lax.axis_index("warpgroup"), strip * (columns // SLICE)
        own_tile = lax.div(first_slice, TILE_SLICES)
        first_tile = jnp.minimum(own_tile, weight.tiles.codes.shape[0] - span)
        x = x.at[lax.div(lax.rem(first_slice, TILE_SLICES), TILE_SLICES // x.shape[0])]

        def tiles_of(step: Index, first: Index) -> pl.Slice:
            return pl.ds(first + (step * warpgroups + me) * STEP_TILES, STEP_TILES)

        def fetch_step(step: Index, slot: Index) -> None:
            for source, buffer in zip(
                jax.tree.leaves(weight.tiles), jax.tree.leaves(smem), strict=True
            ):
                fetch(source.at[tiles_of(step, first_tile)], buffer.at[slot], arrived.at[slot])

        def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
            slot = me * stages + lax.rem(step, stages)
            operands = load_operands(x.at[tiles_of(step, margin + first_tile - own_tile)])
            plgpu.barrier_wait(arrived.at[slot])
            tiles = jax.tree.map(lambda buffer: buffer.at[slot], smem)
            total = add_products(total, tiles, KINDS[weight.kind], operands, dtype)

            @pl.when(step + stages < steps)
            def refill() -> None:
                plgpu.commit_smem()  # Every warp must have read the slot before the copy engine writes to it.
                fetch_step(step + stages, slot)

            return total

        for step in range(stages):
            fetch_step(step, me * stages + step)
        return by_vector(lax.fori_loop(0, steps, add_step, filled(SUMS, 0, FRAGMENT)), count)

    def add_up(partial: Ref, out: Ref) -> None:
        layout = tiled(warps=(max(count // 2, 1), 1), lanes=(min(count, 2), STRIP), vector=1)
        sums = (
            load(partial.at[warp, :, :count].T, layout) for warp in range(warpgroups * STEP_TILES)
        )
        store(out, functools.reduce(jnp.add, sums).astype(dtype))

    def body(
        xs: list[Ref], weights: tuple[QuantizedWeight, ...], *outs: Ref, partial: Ref, summed: Ref
    ) -> None:
        me, slots = lax.axis_index("warpgroup"), warpgroups * stages

        def one_strip(x: Ref, weight: QuantizedWeight, out: Ref, strip: jax.Array) -> None:
            smem = jax.tree.map(
                lambda part: plgpu.SMEM((slots, STEP_TILES, *part.shape[1:]), part.dtype),
                weight.tiles,
            )
            arrived = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(smem)), num_barriers=slots)
            run = functools.partial(multiply, x, weight, strip)
            partial[pl.ds(me * STEP_TILES, STEP_TILES)] = pl.run_scoped(
                run, smem, arrived, collective_axes="warpgroup"
            )
            plgpu.barrier_arrive(summed)
            plgpu.barrier_wait(summed)
            pl.when(me == 0)(lambda: add_up(partial, out.at[:, pl.ds(strip * STRIP, STRIP)]))

        strip = lax.axis_index("strips")
        for x, weight, out, own in zip(xs, weights, outs, strips, strict=True):
            pl.when((strip >= 0) & (strip < own))(
                functools.partial(one_strip, x, weight, out, strip)
            )
            strip -= own

    by_group = [
        x.reshape(*x.shape[:2], -1, KINDS[weight.kind].group // SLICE, count, SLICE)
        for weight in weights
    ]
    outs = kernel(
        body,
        name="quantized_matvec",
        out_type=tuple(jax.ShapeDtypeStruct((count, own * STRIP), dtype) for own in strips),
        grid=(sum(strips),),
        grid_names=("strips",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        scratch_types={
            "partial": plgpu.SMEM((warpgroups * STEP_TILES, *SUMS[1:]), jnp.float32),
            "summed": plgpu.Barrier(num_arrivals=warpgroups),
        },
    )(by_group, weights)
    return [out[:used, : weight.shape[0]] for out, weight in zip(outs, weights, strict=True)]


def _aligned(x: jax.Array, span: int) -> tuple[jax.Array, int]:
    """x as [starts, tiles, slices, vectors, 16], once for each place in a tile where a strip can start.

    A block reads `span` whole tiles, which may reach into the neighbouring strips. Zeros on both sides of x cancel
    those. Also returns how many tiles of zeros come first. At the usual widths there is one start and no zeros.
    """
    count, columns = x.shape
    margin = span - pl.cdiv(columns, TILE_COLUMNS)
    before = range(
        margin * TILE_COLUMNS, (margin + 1) * TILE_COLUMNS, math.gcd(columns, TILE_COLUMNS)
    )
    shifted = [
        jnp.pad(x, ((0, 0), (zeros, (margin + span) * TILE_COLUMNS - columns - zeros)))
        for zeros in before
    ]
    return jnp.stack(shifted).reshape(len(before), count, -1, TILE_SLICES, SLICE).transpose(
        0, 2, 3, 1, 4
    ), margin
