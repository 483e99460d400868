"""Which multiprocessor takes each tile of attention, and what its warpgroups do."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import Index, Ref, Specialized, persistent

BLOCK = 128  # the queries (forward) or keys (backward) of a tile; lengths are padded to a multiple
ROWS = 64  # of those, each consumer warpgroup has this many
CONSUMERS = BLOCK // ROWS
# By the count of consumers, the registers of a producer's thread and of a consumer's. Together they
# must not exceed what the block starts with, or a consumer waits for its share forever.
REGISTERS = {2: (24, 240), 3: (32, 160)}


def keys_per_step(dim: int) -> int:
    """How many keys to stream at a time, so that two stages of them and their values fit."""
    return BLOCK if dim <= 128 else BLOCK // 2


class Tile(NamedTuple):
    batch: jax.Array
    head: jax.Array
    block: jax.Array


class Progress(NamedTuple):
    """How many tiles, and how many streamed blocks, a warpgroup has been through."""

    tiles: jax.Array
    turns: jax.Array

    def after(self, turns: Index) -> "Progress":
        """Once one more tile, of so many turns, is done."""
        return Progress(self.tiles + 1, self.turns + turns)


class Tiles(NamedTuple):
    """All the tiles of a kernel, dealt in pairs to the workers of a persistent grid.

    Under a causal mask the blocks' costs rise or fall evenly, so a pair from the two ends always
    costs the same. Neighbouring pairs share a head, and so find its data in the L2 cache.
    """

    batch: int
    heads: int
    blocks: int
    max_workers: int

    @property
    def pairs(self) -> int:
        return self.batch * self.heads * math.ceil(self.blocks / 2)

    @property
    def workers(self) -> int:
        return min(self.max_workers, self.pairs)

    def deal(self, costs: jax.Array) -> jax.Array:
        """The pair for each [round, worker], where documents make `costs` [batch, blocks] uneven.

        Each round keeps its pairs, for the cache's sake, but the rounds are sorted by cost in
        alternate directions. The last one falls, which leaves its gaps at the end.
        """
        low = jnp.arange(math.ceil(self.blocks / 2))
        high = self.blocks - 1 - low
        of_pairs = jnp.repeat(costs[:, low] + costs[:, high] * (low != high), self.heads, axis=0)
        padded = jnp.pad(of_pairs.ravel(), (0, -self.pairs % self.workers), constant_values=-1)
        by_round = padded.reshape(-1, self.workers)
        rounds = jnp.arange(len(by_round))[:, None]
        return rounds * self.workers + jnp.argsort(jnp.where(rounds[::-1] % 2, by_round, -by_round))

    def loop(self, visit: Callable[[Tile, Progress], Progress], dealt: Ref = None) -> Progress:
        """Visit this worker's tiles. With one worker for each head, a head's tiles run in turn."""
        worker = lax.axis_index("workers")
        per_head = math.ceil(self.blocks / 2)

        def visit_pair(round: jax.Array, done: Progress) -> Progress:
            if self.workers == self.batch * self.heads:
                pair = worker * per_head + round
            else:
                pair = round * self.workers + worker if dealt is None else dealt[round, worker]
            row, low = lax.div(pair, per_head), lax.rem(pair, per_head)
            batch, head = lax.div(row, self.heads), lax.rem(row, self.heads)
            high = self.blocks - 1 - low

            def visit_end(end: jax.Array, done: Progress) -> Progress:
                return visit(Tile(batch, head, lax.select(end == 0, high, low)), done)

            return lax.fori_loop(0, jnp.where(low == high, 1, 2), visit_end, done)

        rounds = lax.div(self.pairs - worker + self.workers - 1, self.workers)
        return lax.fori_loop(0, rounds, visit_pair, Progress(jnp.int32(0), jnp.int32(0)))


def with_accumulators(
    visit: Callable[..., Progress], *shapes: tuple[int, int]
) -> Callable[[Tile, Progress], Progress]:
    """`visit(tile, done, *accumulators)`, with accumulators that start each tile at zero."""
    return lambda tile, done: pl.run_scoped(
        functools.partial(visit, tile, done), *map(plgpu.ACC, shapes)
    )


class PingPong(NamedTuple):
    """The consumers take turns to start products, so that one's softmax hides behind them."""

    barriers: Ref  # one for each consumer, which says that its turn has come

    @classmethod
    def allocate(cls, consumers: int = CONSUMERS) -> "PingPong":
        return cls(plgpu.Barrier(num_barriers=consumers))

    @contextlib.contextmanager
    def playing(self, me: jax.Array) -> Iterator[None]:
        """Around all turns: gives consumer 0 the first, and ends with no arrival left unseen."""
        pl.when(me == 1)(lambda: plgpu.barrier_arrive(self.barriers.at[0]))
        yield
        pl.when(me == 0)(lambda: plgpu.barrier_wait(self.barriers.at[0]))

    @contextlib.contextmanager
    def turn(self, me: jax.Array) -> Iterator[None]:
        plgpu.barrier_wait(self.barriers.at[me])
        yield
        count = self.barriers.shape[0]
        plgpu.barrier_arrive(self.barriers.at[1 - me if count == 2 else lax.rem(me + 1, count)])


def specialized(
    make_worker: Callable[..., Specialized], tiles: Tiles, consumers: int = CONSUMERS, **launch: Any
) -> Callable[..., Any]:
    """A persistent kernel over the tiles. Its producer hands most of its registers to the rest."""
    return persistent(
        functools.partial(make_worker, tiles),
        consumers=consumers,
        blocks=tiles.workers,
        registers=REGISTERS[consumers],
        **launch,
    )


def head_rows(array: Ref, batch: jax.Array, head: jax.Array, start: jax.Array, size: int) -> Ref:
    """[size, dim] of an array [batch, length, heads, dim]."""
    return array.at[batch, pl.ds(start, size), head]
