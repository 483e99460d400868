"""Flash attention's forward pass.

A tile is 128 queries of one head. The producer warpgroup streams blocks of keys and values through
shared memory, from the diagonal backwards, so that only a tile's first 128 keys need the causal
mask. Each of two consumer warpgroups owns 64 queries. It starts the scores of one block and the
weighted values of the block before, then runs the softmax while the tensor cores work.
The exponentials bound it at head size 64, and the tensor cores above that.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.mask import Mask, segment_spans
from pallas_ops.attention.schedule import (
    BLOCK,
    CONSUMERS,
    ROWS,
    PingPong,
    Progress,
    Tile,
    Tiles,
    head_rows,
    keys_per_step,
    specialized,
    with_accumulators,
)
from pallas_ops.attention.softmax import Softmax, along_rows
from pallas_ops.attention.tuning import Tuning
from pallas_ops.mosaic import (
    Index,
    Ref,
    Ring,
    Specialized,
    multiprocessors,
    not_hoisted,
    set_accumulator,
    store_through,
    swizzled,
)

STAGED_COLUMNS = 128  # There is no room for more. A wider output leaves in pieces.

type Carry = tuple[jax.Array, Softmax]  # with the last block's weights, not yet applied


class QKV[T](NamedTuple):
    q: T
    k: T
    v: T


@functools.partial(jax.jit, static_argnames=("scale", "tuning"))
def forward(
    inputs: QKV[jax.Array], mask: Mask, *, scale: float, tuning: Tuning
) -> tuple[jax.Array, jax.Array]:
    """The output, and each query's base-2 logsumexp [batch, heads, queries]."""
    batch, queries, heads, dim = inputs.q.shape
    width = keys_per_step(dim)
    spans = mask.segments and segment_spans(mask.segments.q, BLOCK, mask.segments.kv, width)
    worker = functools.partial(ForwardWorker, scale)
    tiles = Tiles(batch, heads, queries // BLOCK, multiprocessors())
    return launch(worker, tiles, inputs.q, tuning, CONSUMERS, width)(inputs, mask, spans)


def launch(
    worker: Callable[..., Specialized], tiles: Tiles, q: jax.Array, tuning: Tuning, consumers: int,
    width: int,
) -> Callable[..., Any]:  # fmt: skip
    batch, queries, heads, dim = q.shape
    dtype = q.dtype
    stages = QKV(tuning.forward_q_stages, tuning.forward_stages, tuning.forward_stages)
    streamed = swizzled((stages.k, width, dim), dtype)
    return specialized(
        worker,
        tiles,
        consumers,
        name="attention_forward",
        out_type=(
            jax.ShapeDtypeStruct(q.shape, dtype),
            jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32),
        ),
        scratch_types={
            "smem": QKV(swizzled((stages.q, consumers * ROWS, dim), dtype), streamed, streamed),
            "staging": swizzled((consumers, ROWS, min(dim, STAGED_COLUMNS)), dtype),
            "rings": QKV(*(Ring.allocate(count, copies=1, readers=consumers) for count in stages)),
            "ping_pong": PingPong.allocate(consumers),
        },
    )


class ForwardWorker(NamedTuple):
    scale: float
    tiles: Tiles
    inputs: QKV[Ref]
    mask: Mask
    spans: Ref
    out: Ref
    logsumexp: Ref
    smem: QKV[Ref]
    staging: Ref  # each consumer's output, on its way to global memory
    rings: QKV[Ring]
    ping_pong: PingPong

    @property
    def width(self) -> int:
        return self.smem.k.shape[1]

    @property
    def height(self) -> int:
        return self.smem.q.shape[1]

    def first_query(self, tile: Tile) -> jax.Array:
        return tile.block * BLOCK

    def key_blocks(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        return self.mask.key_blocks(self.spans, tile, self.inputs.k.shape[1], self.width)

    def produce(self) -> None:
        done = self.tiles.loop(self.fetch_tile)
        self.rings.q.drain(done.tiles)
        self.rings.k.drain(done.turns)
        self.rings.v.drain(done.turns)

    def fetch_tile(self, tile: Tile, done: Progress) -> Progress:
        q, k, v = self.inputs
        last, count = self.key_blocks(tile)
        kv_head = lax.div(tile.head, q.shape[2] // k.shape[2])
        queries = head_rows(q, tile.batch, tile.head, self.first_query(tile), self.height)
        self.rings.q.fill(done.tiles, (queries, self.smem.q))

        @pl.loop(0, count)
        def fetch_block(i: jax.Array) -> None:
            rows = (tile.batch, kv_head, (last - i) * self.width, self.width)
            self.rings.k.fill(done.turns + i, (head_rows(k, *rows), self.smem.k))
            self.rings.v.fill(done.turns + i, (head_rows(v, *rows), self.smem.v))

        return done.after(count)

    def consume(self, me: jax.Array) -> None:
        attend_tile = functools.partial(self.attend_tile, me)
        with self.ping_pong.playing(me):
            self.tiles.loop(with_accumulators(attend_tile, (ROWS, self.out.shape[-1])))

    def attend_tile(self, me: jax.Array, tile: Tile, done: Progress, weighted: Ref) -> Progress:
        last, count = self.key_blocks(tile)
        query = self.first_query(tile) + me * ROWS
        self.attend(me, tile, done, query, me * ROWS, last, count, weighted)
        return done.after(count)

    def attend(
        self, me: jax.Array, tile: Tile, done: Progress, query: jax.Array, row: jax.Array,
        last: jax.Array, count: jax.Array, weighted: Ref,
    ) -> None:  # fmt: skip
        """The online softmax of the queries from that row of the tile. `weighted` sums values."""
        q_slot = self.rings.q.wait(done.tiles)

        def scores_of(i: Index, earlier_weights: jax.Array | None = None) -> jax.Array:
            key = (last - i) * self.width
            all_past = earlier_weights is not None and self.width == BLOCK
            hide = self.mask.for_queries(tile.batch, query, key, self.width, all_past=all_past)
            # A wide head's addresses would not fit in the registers beside its sums.
            slot = q_slot if self.width == BLOCK else not_hoisted(q_slot)
            q = self.smem.q.at[slot, pl.ds(pl.multiple_of(row, ROWS), ROWS)]
            return hide(self.scores(me, q, done.turns + i, weighted, earlier_weights))

        def step(i: jax.Array, carry: Carry) -> Carry:
            weights, softmax = carry
            softmax, weights, rescale = softmax.update(scores_of(i, weights), self.scale)
            # ptxas would move the wait for the values above the softmax, but not across a barrier.
            weights = lax.optimization_barrier(weights)
            self.rescale(done.turns + i, weighted, rescale)
            return weights.astype(self.out.dtype), softmax

        softmax, weights, _ = Softmax.start(ROWS).update(scores_of(0), self.scale)
        self.rings.v.wait(done.turns)
        weights, softmax = lax.fori_loop(1, count, step, (weights.astype(self.out.dtype), softmax))
        self.rings.q.release(done.tiles)
        self.add_values(done.turns + count - 1, weighted, weights)
        self.logsumexp[tile.batch, tile.head, pl.ds(query, ROWS)] = softmax.logsumexp()
        result = softmax.normalize(weighted[...]).astype(self.out.dtype)
        self.rings.v.release(done.turns + count - 1)
        self.store(me, result, head_rows(self.out, tile.batch, tile.head, query, ROWS))

    def scores(
        self, me: jax.Array, q: Ref, turn: Index, weighted: Ref, earlier_weights: jax.Array | None
    ) -> jax.Array:
        """This turn's scores. The last turn's values are started behind them, and left running."""

        def multiply(acc: Ref) -> jax.Array:
            slot = self.rings.k.wait(turn)
            with self.ping_pong.turn(me):
                plgpu.wgmma(acc, q, self.smem.k.at[slot].T)
                if earlier_weights is not None:
                    self.add_values(turn - 1, weighted, earlier_weights)
            return plgpu.wgmma_accumulator_load(acc, wait_n=int(earlier_weights is not None))

        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, self.width)))
        self.rings.k.release(turn)
        return scores

    def add_values(self, turn: Index, weighted: Ref, weights: jax.Array) -> None:
        plgpu.wgmma(weighted, weights, self.smem.v.at[self.rings.v.slot(turn)])

    def rescale(self, turn: Index, weighted: Ref, factors: jax.Array) -> None:
        """Wait for the last turn's values, and bring their sum to the new running max."""
        self.rings.v.wait(turn)
        so_far = weighted[...]
        self.rings.v.release(turn - 1)
        set_accumulator(weighted, so_far * along_rows(factors, so_far))

    def store(self, me: jax.Array, result: jax.Array, destination: Ref) -> None:
        for start in range(0, result.shape[1], STAGED_COLUMNS):
            columns = slice(start, min(start + STAGED_COLUMNS, result.shape[1]))
            store_through(self.staging.at[me], result[:, columns], destination.at[:, columns])
