"""Flash attention's forward pass.

A tile is 128 queries of one head. The producer warpgroup streams blocks of keys and values through shared
memory, from the diagonal backwards, so that only a tile's first block needs the causal mask. Each of two consumer
warpgroups owns 64 queries. It starts the scores of one block and the weighted values of the block before, then
runs the softmax while the tensor cores work. The consumers take turns to start, which keeps them out of step.
The tensor cores bound it at head size 128, and the exponentials at 64.
"""

import functools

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
from pallas_ops.attention.softmax import Softmax, along_rows, left_of, same_segment
from pallas_ops.attention.tuning import Tuning
from pallas_ops.mosaic import (
    Index,
    Ref,
    Ring,
    kernel,
    multiprocessors,
    set_accumulator,
    store_through,
    swizzled,
)


@functools.partial(jax.jit, static_argnames=("causal", "scale", "tuning"))
def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: Segments | None,
    *,
    causal: bool,
    scale: float,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array]:
    """The output, and each query's base-2 log-sum-exp [batch, heads, queries]."""
    (batch, queries, heads, dim), (_, keys, kv_heads, _), dtype = q.shape, k.shape, q.dtype
    tiles, stages = Tiles(batch, heads, queries // BLOCK), tuning.forward_stages
    workers = min(multiprocessors(), tiles.pairs)

    def body(
        q: Ref, k: Ref, v: Ref, segments: Segments | None, span: Ref, out: Ref, log_totals: Ref, *,
        q_smem: Ref, k_smem: Ref, v_smem: Ref, out_smem: Ref, q_ring: Ring, k_ring: Ring, v_ring: Ring, batons: Ref,
    ) -> None:  # fmt: skip
        def key_blocks(tile: Tile) -> tuple[jax.Array, jax.Array]:
            """The last block that the tile sees, and how many it sees."""
            first, end = (
                (span[tile.batch, tile.block, i] for i in (0, 1))
                if segments
                else (0, keys // BLOCK)
            )
            end = tile.block + 1 if causal else jnp.int32(end)
            return end - 1, end - first

        def fetch_tile(tile: Tile, done: Progress) -> Progress:
            last, count = key_blocks(tile)
            kv_head = lax.div(tile.head, heads // kv_heads)
            q_ring.fill(
                done.tiles, (head_rows(q, tile.batch, tile.head, tile.block * BLOCK, BLOCK), q_smem)
            )

            @pl.loop(0, count)
            def fetch_block(i: jax.Array) -> None:
                k_ring.fill(
                    done.turns + i,
                    (head_rows(k, tile.batch, kv_head, (last - i) * BLOCK, BLOCK), k_smem),
                )
                v_ring.fill(
                    done.turns + i,
                    (head_rows(v, tile.batch, kv_head, (last - i) * BLOCK, BLOCK), v_smem),
                )

            return Progress(done.tiles + 1, done.turns + count)

        def producer() -> None:
            done = tiles.loop(workers, fetch_tile)
            q_ring.drain(done.tiles)
            k_ring.drain(done.turns)
            v_ring.drain(done.turns)

        def attend_tile(me: jax.Array, tile: Tile, done: Progress, weighted: Ref) -> Progress:
            last, count = key_blocks(tile)
            first_query = tile.block * BLOCK + me * ROWS
            my_q = q_smem.at[q_ring.wait(done.tiles), pl.ds(me * ROWS, ROWS)]

            def add_values(i: Index, weights: jax.Array) -> None:
                plgpu.wgmma(weighted, weights, v_smem.at[v_ring.slot(done.turns + i)])

            def scores_of(i: Index, earlier_weights: jax.Array | None = None) -> jax.Array:
                """Block i's scores. Behind them, block i - 1's weighted values are started and left running."""

                def multiply(acc: Ref) -> jax.Array:
                    k_slot = k_ring.wait(done.turns + i)
                    plgpu.barrier_wait(batons.at[me])
                    plgpu.wgmma(acc, my_q, k_smem.at[k_slot].T)
                    if earlier_weights is not None:
                        add_values(i - 1, earlier_weights)
                    plgpu.barrier_arrive(batons.at[1 - me])
                    return plgpu.wgmma_accumulator_load(
                        acc, wait_n=int(earlier_weights is not None)
                    )

                if segments:
                    own, other = pl.ds(first_query, ROWS), pl.ds((last - i) * BLOCK, BLOCK)
                    visible = same_segment(
                        segments.q.at[tile.batch, own], segments.kv.at[tile.batch, other]
                    )
                scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, BLOCK)))
                k_ring.release(done.turns + i)
                return jnp.where(visible(scores), scores, -jnp.inf) if segments else scores

            def step(i: jax.Array, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
                softmax, weights, shrink = carry[1].update(scores_of(i, carry[0]), scale)
                # ptxas would move the wait for the values above the softmax, but not across a barrier's loop.
                weights = lax.optimization_barrier(weights)
                v_ring.wait(done.turns + i)
                so_far = weighted[...]
                v_ring.release(done.turns + i - 1)
                set_accumulator(weighted, so_far * along_rows(shrink, so_far))
                return weights.astype(dtype), softmax

            scores = scores_of(0)
            if causal:
                scores = jnp.where(left_of(me * ROWS + 1, scores), scores, -jnp.inf)
            softmax, weights, _ = Softmax.start(ROWS).update(scores, scale)
            v_ring.wait(done.turns)
            weights, softmax = lax.fori_loop(1, count, step, (weights.astype(dtype), softmax))
            q_ring.release(done.tiles)
            add_values(count - 1, weights)
            log_totals[tile.batch, tile.head, pl.ds(first_query, ROWS)] = softmax.logsumexp()
            result = softmax.normalize(weighted[...]).astype(dtype)
            v_ring.release(done.turns + count - 1)
            store_through(
                out_smem.at[me], result, head_rows(out, tile.batch, tile.head, first_query, ROWS)
            )
            return Progress(done.tiles + 1, done.turns + count)

        def consumer(me: jax.Array) -> None:
            def visit(tile: Tile, done: Progress) -> Progress:
                return pl.run_scoped(
                    functools.partial(attend_tile, me, tile, done), plgpu.ACC((ROWS, dim))
                )

            pl.when(me == 1)(lambda: plgpu.barrier_arrive(batons.at[0]))
            tiles.loop(workers, visit)
            pl.when(me == 0)(lambda: plgpu.barrier_wait(batons.at[0]))
            plgpu.wait_smem_to_gmem(0)

        specialize(producer, consumer)

    return kernel(
        body,
        name="attention_forward",
        out_type=(
            jax.ShapeDtypeStruct(q.shape, dtype),
            jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32),
        ),
        grid=(workers,),
        grid_names=("workers",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        scratch_types={
            "q_smem": swizzled((tuning.forward_q_stages, BLOCK, dim), dtype),
            "k_smem": swizzled((stages, BLOCK, dim), dtype),
            "v_smem": swizzled((stages, BLOCK, dim), dtype),
            "out_smem": swizzled((CONSUMERS, ROWS, dim), dtype),
            "q_ring": Ring.allocate(tuning.forward_q_stages, copies=1, readers=CONSUMERS),
            "k_ring": Ring.allocate(stages, copies=1, readers=CONSUMERS),
            "v_ring": Ring.allocate(stages, copies=1, readers=CONSUMERS),
            "batons": plgpu.Barrier(num_barriers=CONSUMERS),
        },
    )(q, k, v, segments, segments and spans(segments.q, segments.kv, BLOCK))
