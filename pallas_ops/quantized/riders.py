"""One vector times adapters' A matrices, the *riders*, in extra blocks of the matvec's launch.

As kernels of their own they would starve behind the matvec. Its first blocks start at once, and
end well before the others. Each takes a few rows of a rider, and each of its warps some columns.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.formulas import Normed, evaluate
from pallas_ops.mosaic import Ref, filled, load, meet, store, tiled, when
from pallas_ops.quantized.products import Vector
from pallas_ops.quantized.strips import WARPS

MOST_RANKS = 4  # of a block. More would take registers, and with them the matvec's resident blocks.


def ranks_of_block(rider: Ref) -> int:
    return math.gcd(rider.shape[0], MOST_RANKS)


def blocks_of(rider: Ref) -> int:
    return int(rider.shape[0]) // ranks_of_block(rider)


def can_ride(columns: int) -> bool:
    """Each thread must read at least two columns of a step."""
    return columns % (WARPS * 32 * 2) == 0


def by_steps(array: jax.Array) -> jax.Array:
    """[rows, columns] as [rows, steps, warps, a warp's columns]."""
    rows, columns = array.shape
    return array.reshape(rows, -1, WARPS, math.gcd(columns // WARPS, 32 * 8))


def scratch(warpgroups: int) -> Any:
    """Each warp's sum for each rank, and then for a norm's squares. Rows stay aligned."""
    return plgpu.SMEM((warpgroups * WARPS, 2 * MOST_RANKS), jnp.float32)


class Ride(NamedTuple):
    """One block's work. The arrays of x and the rider are `by_steps`."""

    x: Vector
    rider: Ref
    out: Ref
    block: jax.Array  # of this rider's
    dots: Ref  # see `scratch`
    summed: Ref

    def run(self) -> None:
        ranks = ranks_of_block(self.rider)
        own = pl.ds(self.block * ranks, ranks)
        self.multiply(self.rider.at[own])
        meet(self.summed)
        when(lax.axis_index("warpgroup") == 0)(lambda: self.write(self.out.at[own]))

    def multiply(self, rows: Ref) -> None:
        """Leave this warpgroup's sums in `dots`."""
        me, warpgroups = lax.axis_index("warpgroup"), self.dots.shape[0] // WARPS
        ranks, steps, _, columns = rows.shape
        layout = tiled(warps=(WARPS, 1), lanes=(1, 32), vector=columns // 32)

        def add_step(turn: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            step = turn * warpgroups + me
            weights = [load(rows.at[rank, step], layout) for rank in range(ranks)]
            x = jax.tree.map(lambda array: load(array.at[0, step], layout), self.x)
            values = evaluate(x.x if isinstance(x, Normed) else x).astype(jnp.float32)
            squares = [values * values] if isinstance(x, Normed) else []
            values = values * x.gain if isinstance(x, Normed) else values
            terms = [values * weight.astype(jnp.float32) for weight in weights] + squares
            return [total + term.sum(axis=1) for total, term in zip(sums, terms, strict=True)]

        zeros = [filled((WARPS,), 0, layout.reduce(1))] * (ranks + isinstance(self.x, Normed))
        turns = lax.div(steps + warpgroups - 1 - me, warpgroups)
        for place, total in enumerate(lax.fori_loop(0, turns, add_step, zeros)):
            store(self.dots.at[pl.ds(me * WARPS, WARPS), place], total)

    def write(self, out: Ref) -> None:
        def total(place: int) -> jax.Array:
            warps = range(self.dots.shape[0])
            return functools.reduce(jnp.add, (self.dots[warp, place] for warp in warps))

        totals = [total(rank) for rank in range(out.shape[0])]
        if isinstance(self.x, Normed):
            scale = lax.rsqrt(total(len(totals)) * (1 / self.x.gain.size) + self.x.eps)
            totals = [one * scale for one in totals]
        for rank, one in enumerate(totals):
            out[rank] = one.astype(out.dtype)
