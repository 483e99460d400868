"""Flash attention's backward pass for heads of 256, as two kernels.

At this size one gradient of 64 rows fills half of a warpgroup's registers. A tile of `backward.py`
could hold only 64 keys, and would double its additions to dq. So dq has a kernel of its own, which
computes the scores again: seven matrix products in place of five, but nothing is added in global
memory, and every sum has a fixed order. The tensor cores bound both kernels.

The dk and dv kernel's tile is 64 keys, past which the producer streams queries as in `backward.py`.
One consumer computes the softmax's weights and sums dv. It passes the weights through shared memory
to the other, which turns them into the scores' gradient (ds) and sums dk.

The dq kernel's tile is 128 queries, 64 for each consumer, as in `forward.py`. With their output
gradients they leave room for three blocks, so values and keys alternate in one ring.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.backward import Operands, Sweep, plan_sweeps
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
    specialized,
    with_accumulators,
)
from pallas_ops.attention.softmax import LOG2_E, PER_ROW, TILE, along_columns, along_rows
from pallas_ops.mosaic import (
    Index,
    Ref,
    Ring,
    load,
    multiprocessors,
    not_hoisted,
    product,
    store,
    swizzled,
)

WIDTH = 64  # the queries or keys of a step
STAGES = 2  # of queries
KV_SLOTS = 3


@functools.partial(jax.jit, static_argnames="scale")
def dk_and_dv(inputs: Operands, mask: Mask, *, scale: float) -> tuple[jax.Array, jax.Array]:
    batch, keys, kv_heads, dim = inputs.k.shape
    dtype = inputs.k.dtype
    tiles = Tiles(batch, kv_heads, keys // ROWS, multiprocessors())
    streamed = swizzled((STAGES, WIDTH, dim), dtype)
    vector = plgpu.SMEM((STAGES, WIDTH), jnp.float32)
    resident = swizzled((1, ROWS, dim), dtype)
    return specialized(
        functools.partial(KeyWorker, scale),
        tiles,
        name="attention_dk_dv",
        out_type=(jax.ShapeDtypeStruct(inputs.k.shape, dtype),) * 2,
        scratch_types={
            "smem": Operands(streamed, streamed, vector, vector, resident, resident),
            "weights": swizzled((STAGES, ROWS, WIDTH), jnp.float32),
            "key_ring": Ring.allocate(1, copies=2, readers=CONSUMERS),
            "q_ring": Ring.allocate(STAGES, copies=2, readers=CONSUMERS),
            "d_out_ring": Ring.allocate(STAGES, copies=2, readers=CONSUMERS),
            "weights_written": plgpu.Barrier(num_barriers=STAGES),
        },
    )(inputs, mask, *plan_sweeps(mask, tiles, ROWS, WIDTH))


class KeyWorker(NamedTuple):
    scale: float
    tiles: Tiles
    inputs: Operands
    mask: Mask
    spans: Ref
    dealt: Ref
    dk: Ref
    dv: Ref
    smem: Operands
    weights: Ref  # They share their queries' slot, so `q_ring` also says when they have been read.
    key_ring: Ring
    q_ring: Ring  # with the logsumexps
    d_out_ring: Ring  # with the deltas
    weights_written: Ref

    def sweep(self, tile: Tile, done: Progress) -> Sweep:
        return Sweep.of(tile, done, self.inputs, self.mask, self.spans, ROWS, WIDTH)

    def produce(self) -> None:
        done = self.tiles.loop(self.fetch_tile, self.dealt)
        self.key_ring.drain(done.tiles)
        self.q_ring.drain(done.turns)
        self.d_out_ring.drain(done.turns)

    def fetch_tile(self, tile: Tile, done: Progress) -> Progress:
        sweep = self.sweep(tile, done)

        def fetch_queries(step: Index) -> None:
            q, d_out, logsumexp, delta = sweep.query_copies(step, self.inputs, self.smem)
            self.d_out_ring.fill(sweep.turn(step), d_out, delta)  # Its slot is free first.
            self.q_ring.fill(sweep.turn(step), q, logsumexp)

        fetch_queries(0)
        self.key_ring.fill(done.tiles, *sweep.key_copies(self.inputs, self.smem))
        pl.loop(1, sweep.steps)(fetch_queries)
        return done.after(sweep.steps)

    def consume(self, me: jax.Array) -> None:
        lax.cond(
            me == 0,
            lambda: self.sum_over_steps(self.add_to_dv, self.dv, 1),
            lambda: self.sum_over_steps(self.add_to_dk, self.dk, self.scale),
        )

    def sum_over_steps(
        self, add: Callable[[Sweep, Ref, jax.Array], None], gradient: Ref, scale: float
    ) -> None:
        def run_tile(tile: Tile, done: Progress, acc: Ref) -> Progress:
            sweep = self.sweep(tile, done)
            self.key_ring.wait(done.tiles)
            pl.loop(0, sweep.steps)(functools.partial(add, sweep, acc))
            self.key_ring.release(done.tiles)
            rows = head_rows(gradient, tile.batch, tile.head, tile.block * ROWS, ROWS)
            store(rows, (acc[...] * scale).astype(gradient.dtype))
            return done.after(sweep.steps)

        self.tiles.loop(with_accumulators(run_tile, (ROWS, gradient.shape[-1])), self.dealt)

    def add_to_dv(self, sweep: Sweep, dv: Ref, step: jax.Array) -> None:
        turn = sweep.turn(step)
        hide = self.mask.for_keys(
            sweep.tile.batch, sweep.tile.block * ROWS, sweep.query(step), WIDTH
        )
        slot = self.q_ring.wait(turn)
        scores = product(self.smem.k.at[0], self.smem.q.at[slot].T)
        logsumexp = along_columns(self.smem.logsumexp.at[slot], scores)
        weights = hide(jnp.exp2(scores * (self.scale * LOG2_E) - logsumexp))
        self.weights[slot] = weights
        plgpu.barrier_arrive(self.weights_written.at[slot])
        self.d_out_ring.wait(turn)
        plgpu.wgmma(dv, weights.astype(self.dv.dtype), self.smem.d_out.at[slot])
        plgpu.commit_smem()  # The copy engine must not overtake the reading of the logsumexps.
        self.q_ring.release(turn)
        plgpu.wgmma_wait(0)
        self.d_out_ring.release(turn)

    def add_to_dk(self, sweep: Sweep, dk: Ref, step: jax.Array) -> None:
        turn = sweep.turn(step)
        slot = self.d_out_ring.wait(turn)
        d_weights = product(self.smem.v.at[0], self.smem.d_out.at[slot].T)
        centered = d_weights - along_columns(self.smem.delta.at[slot], d_weights)
        plgpu.barrier_wait(self.weights_written.at[slot])
        ds = plgpu.load(self.weights.at[slot], layout=TILE) * centered
        self.q_ring.wait(turn)
        plgpu.wgmma(dk, ds.astype(self.dk.dtype), self.smem.q.at[slot])
        plgpu.commit_smem()  # The same for the deltas.
        self.d_out_ring.release(turn)
        plgpu.wgmma_wait(0)
        self.q_ring.release(turn)


@functools.partial(jax.jit, static_argnames="scale")
def dq(inputs: Operands, mask: Mask, *, scale: float) -> jax.Array:
    batch, queries, heads, dim = inputs.q.shape
    dtype = inputs.q.dtype
    spans = mask.segments and segment_spans(mask.segments.q, BLOCK, mask.segments.kv, WIDTH)
    return specialized(
        functools.partial(QueryWorker, scale),
        Tiles(batch, heads, queries // BLOCK, multiprocessors()),
        name="attention_dq",
        out_type=jax.ShapeDtypeStruct(inputs.q.shape, dtype),
        scratch_types={
            "q_smem": swizzled((1, BLOCK, dim), dtype),
            "d_out_smem": swizzled((1, BLOCK, dim), dtype),
            "kv_smem": swizzled((KV_SLOTS, WIDTH, dim), dtype),
            "query_ring": Ring.allocate(1, copies=2, readers=CONSUMERS),
            "kv_ring": Ring.allocate(KV_SLOTS, copies=1, readers=CONSUMERS),
            "ping_pong": PingPong.allocate(),
        },
    )(inputs, mask, spans)


class QueryWorker(NamedTuple):
    scale: float
    tiles: Tiles
    inputs: Operands
    mask: Mask
    spans: Ref
    dq: Ref
    q_smem: Ref
    d_out_smem: Ref
    kv_smem: Ref
    query_ring: Ring
    kv_ring: Ring  # A step takes two turns. Its values come first, as they are released first.
    ping_pong: PingPong

    def key_blocks(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        return self.mask.key_blocks(self.spans, tile, self.inputs.k.shape[1], WIDTH)

    def produce(self) -> None:
        done = self.tiles.loop(self.fetch_tile)
        self.query_ring.drain(done.tiles)
        self.kv_ring.drain(done.turns)

    def fetch_tile(self, tile: Tile, done: Progress) -> Progress:
        q, d_out, _, _, k, v = self.inputs
        last, count = self.key_blocks(tile)
        kv_head = lax.div(tile.head, q.shape[2] // k.shape[2])

        def fetch_keys(step: Index) -> None:
            rows = (tile.batch, kv_head, (last - step) * WIDTH, WIDTH)
            self.kv_ring.fill(done.turns + 2 * step, (head_rows(v, *rows), self.kv_smem))
            self.kv_ring.fill(done.turns + 2 * step + 1, (head_rows(k, *rows), self.kv_smem))

        fetch_keys(0)  # Their slots are free sooner than the queries' is.
        rows = (tile.batch, tile.head, tile.block * BLOCK, BLOCK)
        self.query_ring.fill(
            done.tiles,
            (head_rows(d_out, *rows), self.d_out_smem),
            (head_rows(q, *rows), self.q_smem),
        )
        pl.loop(1, count)(fetch_keys)
        return done.after(2 * count)

    def consume(self, me: jax.Array) -> None:
        run_tile = functools.partial(self.run_tile, me)
        with self.ping_pong.playing(me):
            self.tiles.loop(with_accumulators(run_tile, (ROWS, self.dq.shape[-1])))

    def run_tile(self, me: jax.Array, tile: Tile, done: Progress, dq: Ref) -> Progress:
        last, count = self.key_blocks(tile)
        query = tile.block * BLOCK + me * ROWS
        entries = (tile.batch, tile.head, pl.ds(query, ROWS))
        logsumexp = load(self.inputs.logsumexp.at[entries], PER_ROW)
        delta = load(self.inputs.delta.at[entries], PER_ROW)
        self.query_ring.wait(done.tiles)

        @pl.loop(0, count)
        def add_step(step: jax.Array) -> None:
            turn = done.turns + 2 * step
            hide = self.mask.for_queries(tile.batch, query, (last - step) * WIDTH, WIDTH)
            multiply = functools.partial(self.products, me, turn)
            d_weights, scores = pl.run_scoped(multiply, *[plgpu.ACC((ROWS, WIDTH))] * 2)
            pl.when(step == count - 1)(lambda: self.query_ring.release(done.tiles))
            exponents = scores * (self.scale * LOG2_E) - along_rows(logsumexp, scores)
            weights = jnp.exp2(hide(exponents))
            ds = weights * (d_weights - along_rows(delta, scores))
            plgpu.wgmma(dq, ds.astype(self.dq.dtype), self.kv_smem.at[self.kv_ring.slot(turn + 1)])
            plgpu.wgmma_wait(0)
            self.kv_ring.release(turn + 1)

        rows = head_rows(self.dq, tile.batch, tile.head, query, ROWS)
        store(rows, (dq[...] * self.scale).astype(self.dq.dtype))
        return done.after(2 * count)

    def products(
        self, me: jax.Array, turn: jax.Array, d_weights_acc: Ref, scores_acc: Ref
    ) -> tuple[jax.Array, jax.Array]:
        """The gradient of the softmax's weights, and the scores. Both are [queries, keys]."""
        mine = (0, pl.ds(not_hoisted(me) * ROWS, ROWS))
        v = self.kv_smem.at[self.kv_ring.wait(turn)]
        with self.ping_pong.turn(me):
            plgpu.wgmma(d_weights_acc, self.d_out_smem.at[mine], v.T)
            k = self.kv_smem.at[self.kv_ring.wait(turn + 1)]
            plgpu.wgmma(scores_acc, self.q_smem.at[mine], k.T)
        d_weights = plgpu.wgmma_accumulator_load(d_weights_acc, wait_n=1)
        self.kv_ring.release(turn)
        return d_weights, scores_acc[...]
