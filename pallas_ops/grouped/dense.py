"""Grouped products whose operands both wait in shared memory: those of dense experts, and the
gradient through packed ones.

A tile of the result is 128 by 256. Each of two consumer warpgroups sums 64 of its rows, 64 deep a
step, and leaves one product running while it waits for the next. The producer fetches ahead across
the ends of tiles, and unpacks a packed matrix on its way. The tensor cores bound it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.grouped.groups import Groups
from pallas_ops.grouped.schedule import own_count, own_tile, padded
from pallas_ops.mosaic import (
    Index,
    Pipeline,
    Ref,
    Ring,
    in_one_warp,
    persistent,
    store_through,
    swizzled,
)
from pallas_ops.quantized import strips
from pallas_ops.quantized.kinds import KINDS, Kind
from pallas_ops.quantized.strips import CHUNK, WARPS
from pallas_ops.quantized.tiles import Tiles
from pallas_ops.quantized.weight import QuantizedWeight
from pallas_ops.weights import Weight

ROWS = DEPTH = 64  # of a consumer, and of a step
MOST_ROWS, MOST_COLUMNS = 128, 256  # of a tile
STAGED_COLUMNS = 128


class Tile(NamedTuple):
    """Of a result [matrices, rows, columns]."""

    matrix: jax.Array
    down: jax.Array
    across: jax.Array


@functools.partial(jax.jit, static_argnames="transposed")
def matmul(x: jax.Array, weight: Weight, groups: Groups, *, transposed: bool) -> jax.Array:
    """Each block times its matrix's transpose or, if `transposed`, times the matrix itself."""
    blocks = _as_blocks(x, groups, DEPTH)
    outputs = weight.shape[2 if transposed else 1]
    columns = _tile_size(outputs, MOST_COLUMNS)
    tiles = (blocks.shape[1], DEPTH), (DEPTH, columns) if transposed else (columns, DEPTH)
    like = jax.ShapeDtypeStruct((*blocks.shape[:2], outputs + -outputs % columns), x.dtype)
    if isinstance(weight, QuantizedWeight):
        matrices: Any = jax.tree.map(strips.in_lines, strips.by_strip(weight.matrix))
        worker: Any = functools.partial(Unpacking, kind=KINDS[weight.kind])
        pipeline = Pipeline.allocate(strips.buffers(matrices, stages=2, warpgroups=1))
        launch = _launch(worker, like, tiles, stages=3, pipeline=pipeline)
    else:
        matrices = padded(weight, *tiles[1])
        launch = _launch(Transposed if transposed else Worker, like, tiles, stages=4)
    return launch(blocks, matrices, groups)[:, : groups.size, :outputs].reshape(len(x), outputs)


@jax.jit
def weight_gradient(x: jax.Array, dy: jax.Array, groups: Groups) -> jax.Array:
    outputs, inputs = dy.shape[1], x.shape[1]
    rows, columns = _tile_size(outputs, MOST_ROWS), _tile_size(inputs, MOST_COLUMNS)
    dy, x = _as_blocks(dy, groups, rows), _as_blocks(x, groups, columns)
    like = jax.ShapeDtypeStruct((len(groups.bounds) - 1, dy.shape[2], x.shape[2]), x.dtype)
    tiles = (DEPTH, rows), (DEPTH, columns)
    launch = _launch(Gradient, like, tiles, stages=4, blocks=like.size // (rows * columns))
    busiest_first = jnp.argsort(-jnp.diff(groups.bounds))
    return launch(dy, x, dataclasses.replace(groups, experts=busiest_first))[:, :outputs, :inputs]


def _as_blocks(x: jax.Array, groups: Groups, multiple: int) -> jax.Array:
    return padded(x.reshape(-1, groups.size, x.shape[1]), ROWS, multiple)


def _tile_size(size: int, most: int) -> int:
    return min(max(pl.next_power_of_2(size), ROWS), most)


def _launch(
    worker: Any,
    like: Any,
    tiles: tuple[tuple[int, int], ...],
    stages: int,
    blocks: int | None = None,
    **scratch: Any,
) -> Any:
    consumers = min(like.shape[1], MOST_ROWS) // ROWS
    return persistent(
        worker,
        consumers=consumers,
        blocks=blocks,
        name="grouped_matmul",
        out_type=like,
        scratch_types={
            "smem": [swizzled((stages, *tile), like.dtype) for tile in tiles],
            "staging": swizzled((consumers, ROWS, min(like.shape[2], STAGED_COLUMNS)), like.dtype),
            "ring": Ring.allocate(stages, copies=2, readers=consumers),
            **scratch,
        },
    )


@dataclasses.dataclass
class Worker:
    """Blocks [blocks, rows, inputs] times the transposes of [experts, outputs, inputs]."""

    left: Ref
    right: Ref
    groups: Groups
    out: Ref
    smem: list[Ref]  # for the left operand, and for the right
    staging: Ref
    ring: Ring

    def steps(self, tile: Tile) -> Index:
        return self.left.shape[2] // DEPTH

    def sources(self, tile: Tile, step: Index) -> tuple[Ref, Ref]:
        depth = _nth(step, DEPTH)
        matrix = self.right.at[self.groups.experts[tile.matrix]]
        return self.left.at[tile.matrix, :, depth], self.part_of(matrix, tile, depth)

    def part_of(self, matrix: Ref, tile: Tile, depth: pl.Slice) -> Ref:
        return matrix.at[_nth(tile.across, self.columns), depth]

    def operands(self, slot: Index, me: jax.Array) -> tuple[Ref, Ref]:
        return self.smem[0].at[slot, _nth(me, ROWS)], self.smem[1].at[slot].T

    @property
    def rows(self) -> int:
        return self.staging.shape[0] * ROWS

    @property
    def columns(self) -> int:
        return min(self.out.shape[2], MOST_COLUMNS)

    def count_tiles(self) -> Index:
        blocks = self.groups.bounds[self.groups.bounds.shape[0] - 1]
        return own_count(blocks * (self.out.shape[2] // self.columns))

    def tile(self, index: Index) -> Tile:
        return self.nth_tile(own_tile(index))

    def nth_tile(self, nth: jax.Array) -> Tile:
        down, across = self.out.shape[1] // self.rows, self.out.shape[2] // self.columns
        row = lax.div(nth, across)
        return Tile(lax.div(row, down), lax.rem(row, down), lax.rem(nth, across))

    def produce(self) -> None:
        def fetch_tile(index: jax.Array, turns: jax.Array) -> jax.Array:
            tile = self.tile(index)

            @pl.loop(0, steps := self.steps(tile))
            def fetch_step(step: jax.Array) -> None:
                self.ring.fill(turns + step, *zip(self.sources(tile, step), self.smem, strict=True))

            return turns + steps

        in_one_warp(lambda: self.ring.drain(lax.fori_loop(0, self.count_tiles(), fetch_tile, 0)))

    def consume(self, me: jax.Array) -> None:
        def compute_tile(index: jax.Array, turns: jax.Array) -> jax.Array:
            tile = self.tile(index)
            end = turns + self.steps(tile)
            multiply = functools.partial(self.multiply, me, turns, end)
            total = pl.run_scoped(multiply, plgpu.ACC((ROWS, self.columns)))
            pl.when(end > turns)(lambda: self.ring.release(end - 1))
            self.store(me, tile, total.astype(self.out.dtype))
            return end

        lax.fori_loop(0, self.count_tiles(), compute_tile, 0)

    def multiply(self, me: jax.Array, first: Index, end: Index, total: Ref) -> jax.Array:
        @pl.loop(first, end)
        def add_step(turn: jax.Array) -> None:
            plgpu.wgmma(total, *self.operands(self.ring.wait(turn), me))
            plgpu.wgmma_wait(1)
            pl.when(turn > first)(lambda: self.ring.release(turn - 1))

        return total[...]

    def store(self, me: jax.Array, tile: Tile, total: jax.Array) -> None:
        width = self.staging.shape[2]
        rows = pl.ds(tile.down * self.rows + me * ROWS, ROWS)
        for start in range(0, self.columns, width):
            own = self.out.at[tile.matrix, rows, pl.ds(tile.across * self.columns + start, width)]
            store_through(self.staging.at[me], total[:, start : start + width], own)


class Transposed(Worker):
    """Blocks [blocks, rows, outputs] times [experts, outputs, inputs]."""

    def part_of(self, matrix: Ref, tile: Tile, depth: pl.Slice) -> Ref:
        return matrix.at[depth, _nth(tile.across, self.columns)]

    def operands(self, slot: Index, me: jax.Array) -> tuple[Ref, Ref]:
        return self.smem[0].at[slot, _nth(me, ROWS)], self.smem[1].at[slot]


@dataclasses.dataclass
class Unpacking(Transposed):
    """The same with packed experts, of which a step takes a tile from each of four strips."""

    pipeline: Pipeline
    kind: Kind

    def produce(self) -> None:
        steps = self.left.shape[2] // DEPTH

        def sources(turn: Index) -> Tiles:
            tile = self.tile(lax.div(turn, steps))
            own = _nth(self.groups.experts[tile.matrix] * steps + lax.rem(turn, steps), WARPS)
            return jax.tree.map(lambda part: part.at[own, tile.across], self.right)

        def unpack(turn: jax.Array, wait: Callable[[], Tiles], _: None) -> None:
            block = self.left.at[self.tile(lax.div(turn, steps)).matrix]
            self.ring.fill(turn, (block.at[:, _nth(lax.rem(turn, steps), DEPTH)], self.smem[0]))
            slot = self.ring.slot(turn)
            tiles = strips.from_lines(wait())
            for index, chunk in enumerate(strips.chunks(tiles, self.kind, self.out.dtype)):
                self.smem[1][slot, :, _nth(index, CHUNK)] = chunk
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.ring.full.at[slot])

        turns = self.count_tiles() * steps
        self.pipeline.loop(turns, sources, unpack, None)
        self.ring.drain(turns)


class Gradient(Worker):
    """For each expert, the transpose of its rows of the left operand times those of the right.

    A tile is as deep as its expert is busy. So each has a block of its own, which the card starts
    as soon as a multiprocessor is free, and here `groups.experts` lists them from the busiest.
    """

    def count_tiles(self) -> Index:
        return 1

    def tile(self, index: Index) -> Tile:
        tile = self.nth_tile(lax.axis_index("workers"))
        return tile._replace(matrix=self.groups.experts[tile.matrix])

    def steps(self, tile: Tile) -> Index:
        blocks = self.groups.bounds[tile.matrix + 1] - self.groups.bounds[tile.matrix]
        return blocks * (self.left.shape[1] // DEPTH)

    def sources(self, tile: Tile, step: Index) -> tuple[Ref, Ref]:
        in_block = self.left.shape[1] // DEPTH
        block = self.groups.bounds[tile.matrix] + lax.div(step, in_block)
        depth = _nth(lax.rem(step, in_block), DEPTH)
        return (
            self.left.at[block, depth, _nth(tile.down, self.rows)],
            self.right.at[block, depth, _nth(tile.across, self.columns)],
        )

    def operands(self, slot: Index, me: jax.Array) -> tuple[Ref, Ref]:
        return self.smem[0].at[slot, :, _nth(me, ROWS)].T, self.smem[1].at[slot]


def _nth(index: Index, size: int) -> pl.Slice:
    return pl.ds(index * size, size)
