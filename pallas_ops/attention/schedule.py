"""Which blocks of scores attention computes, and which multiprocessor takes each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import Ref

BLOCK = 128  # the queries (forward) or keys (backward) of a tile; lengths are padded to a multiple of it
ROWS = 64  # of those, each consumer warpgroup has this many
CONSUMERS = BLOCK // ROWS


class Segments(NamedTuple):
    """A query sees the keys that have its id."""

    q: jax.Array  # [batch, queries]
    kv: jax.Array  # [batch, keys]


class Tile(NamedTuple):
    batch: jax.Array
    head: jax.Array
    block: jax.Array


class Progress(NamedTuple):
    """How many tiles, and how many streamed blocks, a warpgroup has been through."""

    tiles: jax.Array
    turns: jax.Array


class Tiles(NamedTuple):
    """All the tiles of a kernel, dealt to a persistent grid in pairs.

    Under a causal mask the first block is the cheapest and the last the dearest, so a pair from the two ends
    always costs the same. Neighbouring pairs share a head, and so find its keys or queries in the L2 cache.
    """

    batch: int
    heads: int
    blocks: int

    @property
    def pairs(self) -> int:
        return self.batch * self.heads * math.ceil(self.blocks / 2)

    def deal(self, workers: int, costs: jax.Array) -> jax.Array:
        """The pair for each [round, worker], where documents make the blocks' costs [batch, blocks] uneven.

        Each round keeps its pairs, for the cache's sake, but the rounds are sorted by cost in alternate directions.
        The last one falls, which leaves its gaps at the end.
        """
        low = jnp.arange(math.ceil(self.blocks / 2))
        high = self.blocks - 1 - low
        of_pairs = jnp.repeat(
            costs[:, low] + costs[:, high] * (low != high), self.heads, axis=0
        ).ravel()
        by_round = jnp.pad(of_pairs, (0, -self.pairs % workers), constant_values=-1).reshape(
            -1, workers
        )
        rounds = jnp.arange(len(by_round))[:, None]
        return rounds * workers + jnp.argsort(jnp.where(rounds[::-1] % 2, by_round, -by_round))

    def loop(
        self, workers: int, visit: Callable[[Tile, Progress], Progress], dealt: Ref = None
    ) -> Progress:
        """Visit this worker's tiles. With one worker for each head, a head's tiles never run side by side."""
        worker, per_head = lax.axis_index("workers"), math.ceil(self.blocks / 2)
        by_head = workers == self.batch * self.heads

        def visit_pair(round: jax.Array, done: Progress) -> Progress:
            if by_head:
                pair = worker * per_head + round
            else:
                pair = round * workers + worker if dealt is None else dealt[round, worker]
            row, low = lax.div(pair, per_head), lax.rem(pair, per_head)
            batch, head, high = (
                lax.div(row, self.heads),
                lax.rem(row, self.heads),
                self.blocks - 1 - low,
            )

            def visit_end(end: jax.Array, done: Progress) -> Progress:
                return visit(Tile(batch, head, lax.select(end == 0, high, low)), done)

            return lax.fori_loop(0, jnp.where(low == high, 1, 2), visit_end, done)

        start = Progress(jnp.int32(0), jnp.int32(0))
        return lax.fori_loop(
            0, lax.div(self.pairs - worker + workers - 1, workers), visit_pair, start
        )


def spans(own: jax.Array, other: jax.Array, other_block: int) -> jax.Array:
    """For each block of `own` ids, the first and past-the-last blocks of `other` that may share an id with it.

    Returns [batch, blocks, 2]. Ids are compared unsigned, so that padding marked -1 sorts after the documents.
    """
    own = own.astype(jnp.uint32).reshape(len(own), -1, 1, BLOCK)
    other = other.astype(jnp.uint32).reshape(len(other), 1, -1, other_block)
    meet = (own.min(-1) <= other.max(-1)) & (other.min(-1) <= own.max(-1))
    return jnp.stack([meet.argmax(-1), meet.shape[-1] - meet[..., ::-1].argmax(-1)], -1).astype(
        jnp.int32
    )


def specialize(producer: Callable[[], None], consumer: Callable[[jax.Array], None]) -> None:
    """One warp of the last warpgroup produces the copies. That warpgroup hands its registers to the consumers."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == CONSUMERS)
    def produce() -> None:
        plgpu.set_max_registers(24, action="decrease")
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(producer))

    @pl.when(warpgroup < CONSUMERS)
    def consume() -> None:
        plgpu.set_max_registers(240, action="increase")
        consumer(warpgroup)


def head_rows(array: Ref, batch: jax.Array, head: jax.Array, start: jax.Array, size: int) -> Ref:
    """[size, dim] of an array [batch, length, heads, dim]."""
    return array.at[batch, pl.ds(start, size), head]
