"""Up to eight vectors times quantized matrices, for every type in `kinds.py`.

A block takes one strip of 16 rows. Each of its warpgroups copies its share of the strip into shared memory, four
tiles a step, and each warp multiplies one tile. No weight is ever converted or scaled: OR-ing a code into the mantissa
of 128.0 makes it the float 128 + code, the tensor cores sum those against the vectors exactly, and each group's scale
and offset are applied to the sums in float32. That is about two instructions a weight, so memory bounds the speed.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic import Index, Ref, fetch, filled, is_interpreted, kernel, load, spread, store, tiled
from pallas_ops.quantized.kinds import KINDS, Kind
from pallas_ops.quantized.ptx import FRAGMENT, MAX_VECTORS, mask_and_set, vectors_layout, warp_mma
from pallas_ops.quantized.weight import (
    SLICE,
    STEP_TILES,
    STRIP,
    TILE_COLUMNS,
    Plane,
    QuantizedWeight,
    Tiles,
    planes,
    window,
)

SHAPE = (STEP_TILES, STRIP, MAX_VECTORS)
PER_ROW = FRAGMENT.reduce(2)
TILE_SLICES = TILE_COLUMNS // SLICE
BIAS = 128  # the smallest power of two whose bfloat16 mantissa counts in ones


def twice(value: float, dtype: DTypeLike) -> int:
    """A word that holds `value` in both halves."""
    return int(np.full(2, value, dtype).view(np.int32)[0])


def slice_of_plane(words: Sequence[jax.Array], plane: Plane, index: int, dtype: DTypeLike) -> jax.Array:
    """One slice of one plane, as pairs of floats: (128 + its bits) * 2 ** plane.shift."""
    array, position = divmod(index * plane.width, 16)
    ones = jnp.finfo(dtype).nmant - 7  # the mantissa bit of 128.0 that is worth 1
    word = words[plane.shift + array]
    moved = word >> position - ones if position >= ones else word << ones - position
    return mask_and_set(moved, ((1 << plane.width) - 1 << ones) * 0x10001, twice(BIAS << plane.shift, dtype))


def group_term(tiles: Tiles, kind: Kind, term: int, group: int) -> jax.Array:
    """A group's scale (term 0) or offset (term 1) for each row, in float32."""
    index = term * (TILE_COLUMNS // kind.group) + group
    if not kind.is_k_quant:
        return load(tiles.coarse.at[:, index], PER_ROW).astype(jnp.float32)
    signed_byte = load(tiles.fine.at[:, index // 4], PER_ROW) << 24 - 8 * (index % 4) >> 24
    return load(tiles.coarse.at[:, term], PER_ROW).astype(jnp.float32) * signed_byte.astype(jnp.float32)


def add_tiles(total: jax.Array, tiles: Tiles, kind: Kind, vectors: Sequence[jax.Array]) -> jax.Array:
    """Add each warp's tile times its slices of the vectors."""
    dtype, per_group = vectors[0].dtype, kind.group // SLICE
    words = [load(tiles.codes.at[:, array], FRAGMENT) for array in range(kind.bits)]
    excess = kind.zero + sum(BIAS << plane.shift for plane in planes(kind))
    minus_excess = filled(SHAPE, twice(-excess, dtype), FRAGMENT, jnp.int32)

    for group in range(TILE_COLUMNS // kind.group):
        slices = range(group * per_group, (group + 1) * per_group)
        # This cancels what the codes carry too much. It is also the sum of each vector, which the offset needs.
        correction = filled(SHAPE, 0, FRAGMENT)
        for index in slices:
            correction = warp_mma(correction, minus_excess, vectors[index])
        dots = correction
        for index, plane in itertools.product(slices, planes(kind)):
            dots = warp_mma(dots, slice_of_plane(words, plane, index, dtype), vectors[index])
        total += dots * spread(group_term(tiles, kind, 0, group), SHAPE, (0, 1), FRAGMENT)
        if kind.terms == 2:
            offset = group_term(tiles, kind, 1, group) * (kind.offset_sign / -excess)
            total += correction * spread(offset, SHAPE, (0, 1), FRAGMENT)
    return total


def _aligned(x: jax.Array, span: int) -> tuple[jax.Array, int]:
    """x as [starts, tiles, slices, vectors, 16], once for each place in a tile where a strip can start.

    A block reads `span` whole tiles, which may reach into the neighbouring strips. Zeros on both sides of x cancel
    those. Also returns how many tiles of zeros come first. At the usual widths there is one start and no zeros.
    """
    count, columns = x.shape
    margin = span - pl.cdiv(columns, TILE_COLUMNS)
    before = range(margin * TILE_COLUMNS, (margin + 1) * TILE_COLUMNS, math.gcd(columns, TILE_COLUMNS))
    shifted = [jnp.pad(x, ((0, 0), (zeros, (margin + span) * TILE_COLUMNS - columns - zeros))) for zeros in before]
    return jnp.stack(shifted).reshape(len(before), count, -1, TILE_SLICES, SLICE).transpose(0, 2, 3, 1, 4), margin


@functools.partial(jax.jit, static_argnames=("warpgroups", "stages", "pdl"))
def matvec(
    x: jax.Array,
    weights: tuple[QuantizedWeight, ...],
    warpgroups: int | None = None,
    stages: int = 4,
    pdl: bool = False,
) -> list[jax.Array]:
    """x [vectors, columns] times the transpose of each weight."""
    used, columns = x.shape
    count, strip_slices = pl.next_power_of_2(used), columns // SLICE
    strips = [pl.cdiv(weight.shape[0], STRIP) for weight in weights]
    all_steps = pl.cdiv(window(columns), STEP_TILES)
    warpgroups = math.gcd(all_steps, warpgroups or (1 if sum(strips) > 600 else 2))
    steps = all_steps // warpgroups
    stages = min(stages, steps)
    span = all_steps * STEP_TILES
    x, margin = _aligned(jnp.pad(x, ((0, count - used), (0, 0))), span)

    def multiply_strip(
        x: Ref, weight: QuantizedWeight, strip: jax.Array, partial: Ref, arrived: Ref, smem: Tiles
    ) -> None:
        me = lax.axis_index("warpgroup")
        own_tile, start = lax.div(strip * strip_slices, TILE_SLICES), lax.rem(strip * strip_slices, TILE_SLICES)
        first_tile = jnp.minimum(own_tile, weight.tiles.codes.shape[0] - span)
        x = x.at[
            lax.div(start, TILE_SLICES // x.shape[0]), pl.ds(margin + first_tile - own_tile if margin else 0, span)
        ]

        def fetch_step(step: Index, slot: Index) -> None:
            tiles = pl.ds(first_tile + (step * warpgroups + me) * STEP_TILES, STEP_TILES)
            for source, buffer in zip(jax.tree.leaves(weight.tiles), jax.tree.leaves(smem), strict=True):
                fetch(source.at[tiles], buffer.at[slot], arrived.at[slot])

        def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
            slot, own = (
                me * stages + lax.rem(step, stages),
                x.at[pl.ds((step * warpgroups + me) * STEP_TILES, STEP_TILES)],
            )
            vectors = [load(own.at[:, index], vectors_layout(count)) for index in range(TILE_SLICES)]
            plgpu.barrier_wait(arrived.at[slot])
            total = add_tiles(total, jax.tree.map(lambda buffer: buffer.at[slot], smem), KINDS[weight.kind], vectors)
            if steps > stages:

                @pl.when(step + stages < steps)
                def refill() -> None:
                    plgpu.commit_smem()  # Every warp must have read the slot before the copy engine writes to it.
                    fetch_step(step + stages, slot)

            return total

        for step in range(stages):
            fetch_step(step, me * stages + step)
        if pdl and not is_interpreted():
            plgpu.griddepcontrol_launch_dependents()
            plgpu.griddepcontrol_wait()
        partial[pl.ds(me * STEP_TILES, STEP_TILES)] = lax.fori_loop(0, steps, add_step, filled(SHAPE, 0, FRAGMENT))

    def add_up(partial: Ref, out: Ref) -> None:
        layout = tiled(warps=(max(count // 2, 1), 1), lanes=(min(count, 2), STRIP), vector=1)
        sums = (load(partial.at[warp, :, :count].T, layout) for warp in range(warpgroups * STEP_TILES))
        store(out, functools.reduce(jnp.add, sums).astype(out.dtype))

    def body(x: Ref, weights: tuple[QuantizedWeight, ...], *refs: Ref) -> None:
        *outs, partial, summed = refs

        def one_strip(weight: QuantizedWeight, out: Ref, strip: jax.Array) -> None:
            slots = warpgroups * stages
            smem = jax.tree.map(lambda part: plgpu.SMEM((slots, STEP_TILES, *part.shape[1:]), part.dtype), weight.tiles)
            arrived = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(smem)), num_barriers=slots)
            multiply = functools.partial(multiply_strip, x, weight, strip, partial)
            pl.run_scoped(multiply, arrived, smem, collective_axes="warpgroup")
            plgpu.barrier_arrive(summed)
            plgpu.barrier_wait(summed)
            pl.when(lax.axis_index("warpgroup") == 0)(lambda: add_up(partial, out.at[:, pl.ds(strip * STRIP, STRIP)]))

        strip = lax.axis_index("strips")
        for weight, out, own in zip(weights, outs, strips, strict=True):
            pl.when((strip >= 0) & (strip < own))(functools.partial(one_strip, weight, out, strip))
            strip -= own

    outs = kernel(
        body,
        name="quantized_matvec",
        out_type=tuple(jax.ShapeDtypeStruct((count, own * STRIP), x.dtype) for own in strips),
        grid=(sum(strips),),
        grid_names=("strips",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        scratch_types=[
            plgpu.SMEM((warpgroups * STEP_TILES, *SHAPE[1:]), jnp.float32),
            plgpu.Barrier(num_arrivals=warpgroups),
        ],
    )(x, weights)
    return [out[:used, : weight.shape[0]] for out, weight in zip(outs, weights, strict=True)]
