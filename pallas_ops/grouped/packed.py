"""Blocks of tokens times their experts' packed matrices.

As in `quantized/matmul.py`, a consumer warpgroup unpacks 64 rows of a matrix into its registers,
where they are the tensor cores' left operand. The tokens are the right one, so a block of 8 costs
little more than its matrix takes to read. The producer fetches ahead across the ends of tiles,
since an expert's rows are short. Memory bounds small blocks, and the tensor cores large ones.
"""

import functools
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.grouped.groups import Groups
from pallas_ops.grouped.schedule import own_count, own_tile
from pallas_ops.mosaic import SHARED_MEMORY, Ref, Ring, in_one_warp, persistent, swizzled
from pallas_ops.quantized import strips
from pallas_ops.quantized.kinds import KINDS, Kind
from pallas_ops.quantized.strips import ROWS, WARPS
from pallas_ops.quantized.tiles import STRIP, TILE_COLUMNS, Tiles
from pallas_ops.quantized.weight import QuantizedWeight

CONSUMERS = 2
MOST_STAGES = 4


def shape_obstacle(weight: QuantizedWeight) -> str | None:
    if weight.shape[1] % ROWS:
        return f"needs packed experts with outputs in multiples of {ROWS}, not {weight.shape}"
    return None


def _tokens_and_stages(tokens: int, matrix: Tiles) -> tuple[int, int]:
    """A tile takes a whole block, or half of one if wide codes leave no room for two stages."""
    stage = CONSUMERS * WARPS * strips.tile_bytes(matrix) + tokens * TILE_COLUMNS * 2
    stages = min((SHARED_MEMORY - CONSUMERS * tokens * ROWS * 2) // stage, MOST_STAGES)
    return (tokens, stages) if stages > 1 else _tokens_and_stages(tokens // 2, matrix)


@jax.jit
def matmul(x: jax.Array, weight: QuantizedWeight, groups: Groups) -> jax.Array:
    outputs = weight.shape[1]
    matrix = strips.by_strip(weight.matrix)
    tokens, stages = _tokens_and_stages(groups.size, matrix)
    matrix = jax.tree.map(strips.in_lines, matrix)
    buffers = strips.buffers(matrix, stages, CONSUMERS)
    width = outputs + -outputs % (CONSUMERS * ROWS)
    return persistent(
        functools.partial(Worker, KINDS[weight.kind], outputs),
        consumers=CONSUMERS,
        name="grouped_packed_matmul",
        out_type=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        scratch_types={
            "buffers": buffers,
            "x_smem": swizzled((stages, tokens, TILE_COLUMNS), x.dtype),
            "staging": swizzled((CONSUMERS, tokens, ROWS), x.dtype),
            "ring": Ring.allocate(
                stages, copies=1 + len(jax.tree.leaves(buffers)), readers=CONSUMERS
            ),
        },
    )(x, matrix, groups.experts, groups.bounds)[:, :outputs]


class Worker(NamedTuple):
    kind: Kind
    outputs: int  # of an expert
    x: Ref
    matrix: Tiles
    experts: Ref
    bounds: Ref
    out: Ref
    buffers: Tiles
    x_smem: Ref
    staging: Ref
    ring: Ring

    @property
    def steps(self) -> int:
        return self.x.shape[1] // TILE_COLUMNS

    @property
    def tiles_down_a_block(self) -> int:
        return self.x.shape[0] // self.experts.shape[0] // self.x_smem.shape[1]

    @property
    def tiles_across(self) -> int:
        return self.out.shape[1] // (CONSUMERS * ROWS)

    def count_tiles(self) -> jax.Array:
        blocks = self.bounds[self.bounds.shape[0] - 1]
        return own_count(blocks * self.tiles_down_a_block * self.tiles_across)

    def tile(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where it is down the result, and across it."""
        nth = own_tile(index)
        return lax.div(nth, self.tiles_across), lax.rem(nth, self.tiles_across)

    def produce(self) -> None:
        @in_one_warp
        def fetch_all() -> None:
            count = self.count_tiles()
            pl.loop(0, count)(self.fetch_tile)
            self.ring.drain(count * self.steps)

    def fetch_tile(self, index: jax.Array) -> None:
        tokens = self.x_smem.shape[1]
        down, across = self.tile(index)
        expert = self.experts[lax.div(down, self.tiles_down_a_block)]
        first_strip = expert * (self.outputs // STRIP) + across * CONSUMERS * WARPS

        @pl.loop(0, self.steps)
        def fetch_step(step: jax.Array) -> None:
            own = pl.ds(first_strip, CONSUMERS * WARPS)
            parts = [part.at[own, step] for part in jax.tree.leaves(self.matrix)]
            x = self.x.at[pl.ds(down * tokens, tokens), pl.ds(step * TILE_COLUMNS, TILE_COLUMNS)]
            copies = zip([*parts, x], [*jax.tree.leaves(self.buffers), self.x_smem], strict=True)
            self.ring.fill(index * self.steps + step, *copies, is_in_bounds=False)

    def consume(self, me: jax.Array) -> None:
        tokens = self.x_smem.shape[1]

        @pl.loop(0, self.count_tiles())
        def compute_tile(index: jax.Array) -> None:
            multiply = functools.partial(self.multiply, me, index)
            total = pl.run_scoped(multiply, plgpu.ACC((ROWS, tokens))).astype(self.out.dtype)
            down, across = self.tile(index)
            outputs = pl.ds((across * CONSUMERS + me) * ROWS, ROWS)
            self.store(me, total, self.out.at[pl.ds(down * tokens, tokens), outputs])

    def multiply(self, me: jax.Array, index: jax.Array, total: Ref) -> jax.Array:
        @pl.loop(index * self.steps, (index + 1) * self.steps)
        def add_step(turn: jax.Array) -> None:
            slot = self.ring.wait(turn)
            tiles = strips.own_tiles(self.buffers, slot, me)
            strips.add_product(total, tiles, self.kind, self.x_smem, slot)
            self.ring.release(turn)

        return total[...]

    def store(self, me: jax.Array, total: jax.Array, destination: Ref) -> None:
        """The sums are [outputs, tokens], and turn on their way into shared memory."""
        staging = self.staging.at[me]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging.T[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, destination)
