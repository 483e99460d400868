"""One query for each head over a KV cache.

A block takes one KV head with all the query heads of its group, so the cache is read once, and one split of that
head's cache: every nth run of 128 slots, up to the filled length. One warpgroup copies and computes. The queries
fill only a few of the tensor cores' 64 rows, which costs nothing here: latency bounds a short cache, and memory a
long one. The splits' results are merged by their log-sum-exps afterwards.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.softmax import TILE, Softmax, along_rows
from pallas_ops.mosaic import Index, Ref, fetch, filled, kernel, swizzled

BLOCK, ROWS, STAGES = 128, 64, 2
BLOCKS_WANTED = 128  # about one for each multiprocessor


@jax.jit
def cache_attention(
    q: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array
) -> jax.Array:
    (batch, kv_heads, capacity, dim), dtype = keys.shape, keys.dtype
    group = q.shape[1] // kv_heads
    rows = group + -group % 8
    splits = max(1, min(capacity // BLOCK, BLOCKS_WANTED // (batch * kv_heads), 16))

    def body(
        q: Ref, keys: Ref, values: Ref, lengths: Ref, out: Ref, log_totals: Ref, *,
        q_smem: Ref, k_smem: Ref, v_smem: Ref, out_smem: Ref, q_arrived: Ref, arrived: Ref,
    ) -> None:  # fmt: skip
        row, head, split = (lax.axis_index(axis) for axis in ("batch", "heads", "splits"))
        fetch(q.at[row, head], q_smem.at[:rows], q_arrived)
        length = jnp.minimum(lengths[row], capacity)
        steps = lax.div(length - split * BLOCK + splits * BLOCK - 1, splits * BLOCK)

        def fetch_step(step: Index) -> None:
            @pl.when(step < steps)
            def start() -> None:
                slot, slots = lax.rem(step, STAGES), pl.ds((step * splits + split) * BLOCK, BLOCK)
                fetch(keys.at[row, head, slots], k_smem.at[slot], arrived.at[slot])
                fetch(values.at[row, head, slots], v_smem.at[slot], arrived.at[slot])

        def product(left: Ref, right: Ref) -> jax.Array:
            def multiply(acc: Ref) -> jax.Array:
                plgpu.wgmma(acc, left, right)
                return acc[...]

            return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[1])))

        def attend(step: jax.Array, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
            slot = lax.rem(step, STAGES)
            plgpu.barrier_wait(arrived.at[slot])
            scores = product(q_smem, k_smem.at[slot].T)
            positions = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=TILE)
            scores = jnp.where(
                positions < length - (step * splits + split) * BLOCK, scores, -jnp.inf
            )
            softmax, weights, shrink = carry[1].update(scores, dim**-0.5)
            weighted = carry[0] * along_rows(shrink, carry[0]) + product(
                weights.astype(dtype), v_smem.at[slot]
            )
            plgpu.commit_smem()  # Every warp must be done with the slot.
            fetch_step(step + STAGES)
            return weighted, softmax

        for step in range(STAGES):
            fetch_step(step)
        plgpu.barrier_wait(q_arrived)
        weighted, softmax = lax.fori_loop(
            0, steps, attend, (filled((ROWS, dim), 0, TILE), Softmax.start(ROWS))
        )
        # The rows past the group's were never written. Whatever they hold stays in them, and is dropped here.
        out_smem[...] = softmax.normalize(weighted)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem.at[:rows], out.at[split, row, head])
        log_totals[split, row, head] = softmax.log_total()
        plgpu.wait_smem_to_gmem(0)

    outputs, log_totals = kernel(
        body,
        name="cache_attention",
        out_type=(
            jax.ShapeDtypeStruct((splits, batch, kv_heads, rows, dim), jnp.float32),
            jax.ShapeDtypeStruct((splits, batch, kv_heads, ROWS), jnp.float32),
        ),
        grid=(batch, kv_heads, splits),
        grid_names=("batch", "heads", "splits"),
        scratch_types={
            "q_smem": swizzled((ROWS, dim), dtype),
            "k_smem": swizzled((STAGES, BLOCK, dim), dtype),
            "v_smem": swizzled((STAGES, BLOCK, dim), dtype),
            "out_smem": swizzled((ROWS, dim), jnp.float32),
            "q_arrived": plgpu.Barrier(),
            "arrived": plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        },
    )(
        jnp.pad(
            q.reshape(batch, kv_heads, group, dim), ((0, 0), (0, 0), (0, rows - group), (0, 0))
        ),
        keys,
        values,
        lengths,
    )
    return (
        _merge(list(outputs[..., :group, :]), list(log_totals[..., :group, None]))
        .astype(dtype)
        .reshape(q.shape)
    )


def _merge(outputs: list[jax.Array], log_totals: list[jax.Array]) -> jax.Array:
    """Written split by split, because XLA makes one kernel of that, and three of the same as reductions."""
    peak = functools.reduce(jnp.maximum, log_totals)
    shares = [jnp.exp2(log_total - peak) for log_total in log_totals]
    return functools.reduce(jnp.add, map(jnp.multiply, shares, outputs)) / functools.reduce(
        jnp.add, shares
    )
