"""Flash attention's forward pass.

A tile is 128 queries of one head. The producer warpgroup streams blocks of keys and values through
shared memory, from the diagonal backwards, so that only a tile's first block needs the causal mask.
Each of two consumer warpgroups owns 64 queries. It starts the scores of one block and the weighted
values of the block before, then runs the softmax while the tensor cores work. The consumers take
turns to start (ping-pong), so that one's softmax overlaps the other's products.
The tensor cores bound it at head size 128, and the exponentials at 64.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.mask import Mask, left_of, segment_spans, span_of
from pallas_ops.attention.schedule import (
    BLOCK,
    CONSUMERS,
    ROWS,
    Progress,
    Tile,
    Tiles,
    head_rows,
    specialized,
)
from pallas_ops.attention.softmax import Softmax, along_rows
from pallas_ops.attention.tuning import Tuning
from pallas_ops.mosaic import (
    Index,
    Ref,
    Ring,
    multiprocessors,
    set_accumulator,
    store_through,
    swizzled,
)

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
    dtype = inputs.q.dtype
    spans = mask.segments and segment_spans(mask.segments.q, BLOCK, mask.segments.kv, BLOCK)
    stages = QKV(tuning.forward_q_stages, tuning.forward_stages, tuning.forward_stages)
    return specialized(
        functools.partial(ForwardWorker, scale),
        Tiles(batch, heads, queries // BLOCK, multiprocessors()),
        name="attention_forward",
        out_type=(
            jax.ShapeDtypeStruct(inputs.q.shape, dtype),
            jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32),
        ),
        scratch_types={
            "smem": QKV(*(swizzled((count, BLOCK, dim), dtype) for count in stages)),
            "staging": swizzled((CONSUMERS, ROWS, dim), dtype),
            "rings": QKV(*(Ring.allocate(count, copies=1, readers=CONSUMERS) for count in stages)),
            "ping_pong": plgpu.Barrier(num_barriers=CONSUMERS),
        },
    )(inputs, mask, spans)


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
    ping_pong: Ref  # a barrier for each consumer, which says that its turn has come

    def key_blocks(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """The last block that the tile sees, and how many it sees."""
        first, end = span_of(self.spans, tile, self.inputs.k.shape[1] // BLOCK)
        end = tile.block + 1 if self.mask.causal else jnp.int32(end)
        return end - 1, end - first

    def produce(self) -> None:
        done = self.tiles.loop(self.fetch_tile)
        self.rings.q.drain(done.tiles)
        self.rings.k.drain(done.turns)
        self.rings.v.drain(done.turns)

    def fetch_tile(self, tile: Tile, done: Progress) -> Progress:
        q, k, v = self.inputs
        last, count = self.key_blocks(tile)
        kv_head = lax.div(tile.head, q.shape[2] // k.shape[2])
        queries = head_rows(q, tile.batch, tile.head, tile.block * BLOCK, BLOCK)
        self.rings.q.fill(done.tiles, (queries, self.smem.q))

        @pl.loop(0, count)
        def fetch_block(i: jax.Array) -> None:
            rows = (tile.batch, kv_head, (last - i) * BLOCK, BLOCK)
            self.rings.k.fill(done.turns + i, (head_rows(k, *rows), self.smem.k))
            self.rings.v.fill(done.turns + i, (head_rows(v, *rows), self.smem.v))

        return done.after(count)

    def consume(self, me: jax.Array) -> None:
        def visit(tile: Tile, done: Progress) -> Progress:
            attend = functools.partial(self.attend_tile, me, tile, done)
            return pl.run_scoped(attend, plgpu.ACC((ROWS, self.out.shape[-1])))

        pl.when(me == 1)(lambda: plgpu.barrier_arrive(self.ping_pong.at[0]))
        self.tiles.loop(visit)
        pl.when(me == 0)(lambda: plgpu.barrier_wait(self.ping_pong.at[0]))

    def attend_tile(self, me: jax.Array, tile: Tile, done: Progress, weighted: Ref) -> Progress:
        """The online softmax of this consumer's queries. `weighted` sums their values."""
        last, count = self.key_blocks(tile)
        query = tile.block * BLOCK + me * ROWS
        q = self.smem.q.at[self.rings.q.wait(done.tiles), pl.ds(me * ROWS, ROWS)]

        def scores_of(i: Index, earlier_weights: jax.Array | None = None) -> jax.Array:
            hide = self.mask.for_queries(tile.batch, query, (last - i) * BLOCK, BLOCK)
            return hide(self.scores(me, q, done.turns + i, weighted, earlier_weights))

        def step(i: jax.Array, carry: Carry) -> Carry:
            weights, softmax = carry
            softmax, weights, rescale = softmax.update(scores_of(i, weights), self.scale)
            # ptxas would move the wait for the values above the softmax, but not across a barrier.
            weights = lax.optimization_barrier(weights)
            self.rescale(done.turns + i, weighted, rescale)
            return weights.astype(q.dtype), softmax

        scores = scores_of(0)
        if self.mask.causal:
            scores = jnp.where(left_of(me * ROWS + 1, scores), scores, -jnp.inf)
        softmax, weights, _ = Softmax.start(ROWS).update(scores, self.scale)
        self.rings.v.wait(done.turns)
        weights, softmax = lax.fori_loop(1, count, step, (weights.astype(q.dtype), softmax))
        self.rings.q.release(done.tiles)
        self.add_values(done.turns + count - 1, weighted, weights)
        self.logsumexp[tile.batch, tile.head, pl.ds(query, ROWS)] = softmax.logsumexp()
        result = softmax.normalize(weighted[...]).astype(q.dtype)
        self.rings.v.release(done.turns + count - 1)
        destination = head_rows(self.out, tile.batch, tile.head, query, ROWS)
        store_through(self.staging.at[me], result, destination)
        return done.after(count)

    def scores(
        self, me: jax.Array, q: Ref, turn: Index, weighted: Ref, earlier_weights: jax.Array | None
    ) -> jax.Array:
        """This turn's scores. The last turn's values are started behind them, and left running."""

        def multiply(acc: Ref) -> jax.Array:
            slot = self.rings.k.wait(turn)
            plgpu.barrier_wait(self.ping_pong.at[me])
            plgpu.wgmma(acc, q, self.smem.k.at[slot].T)
            if earlier_weights is not None:
                self.add_values(turn - 1, weighted, earlier_weights)
            plgpu.barrier_arrive(self.ping_pong.at[1 - me])
            return plgpu.wgmma_accumulator_load(acc, wait_n=int(earlier_weights is not None))

        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, BLOCK)))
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
