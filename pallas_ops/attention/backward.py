"""Flash attention's backward pass, which computes each score once.

A tile is 128 keys of one KV head. The producer warpgroup streams past it the queries of every head in its group,
with their output gradients. Each of two consumer warpgroups owns 64 keys and keeps their dk and dv in registers.
Scores are held transposed, keys by queries, so that they feed those two products without leaving registers.

dq needs both consumers' score gradients, which meet in shared memory. Each consumer multiplies out half of dq and
has the copy engine add it to a float32 array. It does so one step late, so that neither waits for the other.
The tensor cores bound it: five matrix products a step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.schedule import (
    BLOCK,
    CONSUMERS,
    ROWS,
    Progress,
    Segments,
    Tile,
    Tiles,
    head_rows,
    spans,
    specialize,
)
from pallas_ops.attention.softmax import LOG2_E, along_columns, left_of, same_segment
from pallas_ops.attention.tuning import Tuning
from pallas_ops.mosaic import Index, Ref, Ring, kernel, multiprocessors, store_through, swizzled


def afresh(index: jax.Array) -> jax.Array:
    """Keep the compiler from hoisting every address made from `index` out of the loop, and so spilling them."""
    return lax.optimization_barrier(index)


class Streamed(NamedTuple):
    """What each step reads about its queries, as arrays or as views of memory."""

    q: Ref
    d_out: Ref
    log_totals: Ref
    deltas: Ref  # the sum of out * d_out, which is the softmax's correction


@functools.partial(jax.jit, static_argnames=("causal", "scale", "tuning", "repeatable"))
def backward(
    streamed: Streamed,
    k: jax.Array,
    v: jax.Array,
    segments: Segments | None,
    *,
    causal: bool,
    scale: float,
    tuning: Tuning,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """dq, dk and dv. `repeatable` gives a head to one block, so that dq is summed in a fixed order."""
    (batch, queries, heads, dim), (_, keys, kv_heads, _), dtype = streamed.q.shape, k.shape, k.dtype
    tiles, group = Tiles(batch, kv_heads, keys // BLOCK), heads // kv_heads
    workers = batch * kv_heads if repeatable else min(multiprocessors(), tiles.pairs)
    width, stages = tuning.backward_queries, tuning.backward_stages

    def body(
        streamed: Streamed, k: Ref, v: Ref, segments: Segments | None, span: Ref, dealt: Ref,
        dq: Ref, dk: Ref, dv: Ref, *, smem: Streamed, k_smem: Ref, v_smem: Ref, ds_smem: Ref, dq_smem: Ref,
        dkv_smem: Ref, ring: Ring, kv_ring: Ring, shared: Ref,
    ) -> None:  # fmt: skip
        def steps_of(tile: Tile) -> tuple[jax.Array, jax.Array]:
            """The first query that sees the tile, and the number of steps from there."""
            first, end = (
                (span[tile.batch, tile.block, i] for i in (0, 1))
                if segments
                else (0, queries // width)
            )
            first = tile.block * (BLOCK // width) if causal else jnp.int32(first)
            return first * width, (end - first) * group

        def place(tile: Tile, first_query: jax.Array, i: Index) -> tuple[jax.Array, jax.Array]:
            """Step i's head and first query."""
            return tile.head * group + lax.rem(i, group), first_query + lax.div(i, group) * width

        def fetch_tile(tile: Tile, done: Progress) -> Progress:
            first_query, count = steps_of(tile)

            def fetch_step(i: Index) -> None:
                head, start = place(tile, first_query, i)
                blocks = [
                    head_rows(array, tile.batch, head, start, width) for array in streamed[:2]
                ]
                vectors = [
                    array.at[tile.batch, head, pl.ds(start, width)] for array in streamed[2:]
                ]
                ring.fill(done.turns + i, *zip(blocks + vectors, smem, strict=True))

            fetch_step(0)  # Its slot is free sooner than the keys' is.
            own = (tile.batch, tile.head, tile.block * BLOCK, BLOCK)
            kv_ring.fill(done.tiles, (head_rows(k, *own), k_smem), (head_rows(v, *own), v_smem))
            pl.loop(1, count)(fetch_step)
            return Progress(done.tiles + 1, done.turns + count)

        def producer() -> None:
            done = tiles.loop(workers, fetch_tile, dealt)
            kv_ring.drain(done.tiles)
            ring.drain(done.turns)

        def sweep_tile(
            me: jax.Array, tile: Tile, done: Progress, dk_acc: Ref, dv_acc: Ref
        ) -> Progress:
            first_query, count = steps_of(tile)
            kv_slot, mine, first_key = (
                kv_ring.wait(done.tiles),
                pl.ds(me * ROWS, ROWS),
                tile.block * BLOCK + me * ROWS,
            )
            # A consumer's half of dq is 64 by 64, whichever way the step's block of it is longer.
            dq_row, dq_column = (me * ROWS, 0) if width > ROWS else (0, me * ROWS)

            def score_gradients(
                i: Index, scores_acc: Ref, dp_acc: Ref
            ) -> tuple[jax.Array, jax.Array]:
                """The weights and the gradient of the scaled scores, both [keys, queries]."""
                _, start = place(tile, first_query, i)
                if segments:
                    own, other = pl.ds(first_key, ROWS), pl.ds(start, width)
                    visible = same_segment(
                        segments.kv.at[tile.batch, own], segments.q.at[tile.batch, other]
                    )
                slot = ring.wait(done.turns + i)
                plgpu.wgmma(scores_acc, k_smem.at[afresh(kv_slot), mine], smem.q.at[slot].T)
                plgpu.wgmma(dp_acc, v_smem.at[afresh(kv_slot), mine], smem.d_out.at[slot].T)
                scores = plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)
                weights = jnp.exp2(
                    scores * (scale * LOG2_E) - along_columns(smem.log_totals.at[slot], scores)
                )
                if segments:
                    weights = jnp.where(visible(weights), weights, 0)
                if causal:

                    def hide_future(weights: jax.Array) -> jax.Array:
                        return lax.optimization_barrier(
                            jnp.where(left_of(first_key - start, weights), 0, weights)
                        )

                    weights = lax.cond(
                        start < first_key + ROWS, hide_future, lambda same: same, weights
                    )
                ds = weights * (dp_acc[...] - along_columns(smem.deltas.at[slot], scores))
                return weights.astype(dtype), ds.astype(dtype)

            def start_dq(i: Index, dq_acc: Ref) -> None:
                plgpu.barrier_wait(shared)
                ds = ds_smem.at[lax.rem(done.turns + i, 2), :, pl.ds(dq_row, ROWS)]
                plgpu.wgmma(dq_acc, ds.T, k_smem.at[afresh(kv_slot), :, pl.ds(dq_column, ROWS)])

            def send_dq(i: Index, block: jax.Array) -> None:
                head, start = place(tile, first_query, i)
                if repeatable:
                    plgpu.wait_smem_to_gmem(0)
                target = dq.at[
                    tile.batch, pl.ds(start + dq_row, ROWS), head, pl.ds(dq_column, ROWS)
                ]
                store_through(dq_smem.at[afresh(me)], block, target, add=True)

            def step(i: Index, *, first: bool = False) -> None:
                slot, scores_type = ring.slot(done.turns + i), plgpu.ACC((ROWS, width))
                weights, ds = pl.run_scoped(
                    functools.partial(score_gradients, i), scores_type, scores_type
                )

                def products(dq_acc: Ref) -> None:
                    if not first:
                        start_dq(i - 1, dq_acc)
                    plgpu.wgmma(dv_acc, weights, smem.d_out.at[slot])
                    plgpu.wgmma(dk_acc, ds, smem.q.at[slot])
                    block = plgpu.wgmma_accumulator_load(dq_acc, wait_n=2)
                    ds_smem[lax.rem(done.turns + i, 2), mine] = ds
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(
                        shared
                    )  # This also says that the other buffer has been read.
                    if not first:
                        send_dq(i - 1, block)
                    plgpu.wgmma_wait(0)

                pl.run_scoped(products, plgpu.ACC((ROWS, ROWS)))
                ring.release(done.turns + i)

            def last_dq(dq_acc: Ref) -> jax.Array:
                start_dq(count - 1, dq_acc)
                return dq_acc[...]

            step(0, first=True)
            pl.loop(1, count)(step)
            block = pl.run_scoped(last_dq, plgpu.ACC((ROWS, ROWS)))
            kv_ring.release(done.tiles)
            send_dq(count - 1, block)
            for gradient, value in ((dk, dk_acc[...] * scale), (dv, dv_acc[...])):
                target = head_rows(gradient, tile.batch, tile.head, first_key, ROWS)
                store_through(dkv_smem.at[me], value.astype(dtype), target)
            return Progress(done.tiles + 1, done.turns + count)

        def consumer(me: jax.Array) -> None:
            def visit(tile: Tile, done: Progress) -> Progress:
                gradient = plgpu.ACC((ROWS, dim))
                return pl.run_scoped(
                    functools.partial(sweep_tile, me, tile, done), gradient, gradient
                )

            tiles.loop(workers, visit, dealt)
            plgpu.wait_smem_to_gmem(0)

        specialize(producer, consumer)

    span = dealt = None
    if (
        segments
    ):  # A worker has few tiles here, too few for long and short documents to even out by chance.
        span = spans(segments.kv, segments.q, width)
        first = jnp.arange(tiles.blocks) * (BLOCK // width) if causal else span[..., 0]
        dealt = tiles.deal(workers, span[..., 1] - first)

    # Tied to this call's data, or XLA would zero every layer's dq at once, and hold them all.
    zero, _ = lax.optimization_barrier((jnp.float32(0), streamed.d_out))
    dq = jax.new_ref(jnp.full(streamed.q.shape, zero))
    block, vector = swizzled((stages, width, dim), dtype), plgpu.SMEM((stages, width), jnp.float32)
    dk, dv = kernel(
        body,
        name="attention_backward",
        out_type=(jax.ShapeDtypeStruct(k.shape, dtype),) * 2,
        grid=(workers,),
        grid_names=("workers",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        scratch_types={
            "smem": Streamed(block, block, vector, vector),
            "k_smem": swizzled((1, BLOCK, dim), dtype),
            "v_smem": swizzled((1, BLOCK, dim), dtype),
            "ds_smem": swizzled((2, BLOCK, width), dtype),
            "dq_smem": swizzled((CONSUMERS, ROWS, ROWS), jnp.float32),
            "dkv_smem": swizzled((CONSUMERS, ROWS, dim), dtype),
            "ring": Ring.allocate(stages, copies=len(streamed), readers=CONSUMERS),
            "kv_ring": Ring.allocate(1, copies=2, readers=CONSUMERS),
            "shared": plgpu.Barrier(num_arrivals=CONSUMERS),
        },
    )(streamed, k, v, segments, span, dealt, dq)
    return (jax.freeze(dq) * scale).astype(dtype), dk, dv
