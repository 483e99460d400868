"""One query for each head over a KV cache.

A block takes one KV head with all the query heads of its group, so the cache is read once, and one
split of that head's cache: every nth run of slots, up to the filled length. One warpgroup copies
and computes. The queries fill only a few of the tensor cores' 64 rows, which costs nothing here:
latency bounds a short cache, and memory a long one. The splits' results are merged by their
logsumexps afterwards.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.schedule import ROWS, keys_per_step
from pallas_ops.attention.softmax import TILE, Softmax, along_rows
from pallas_ops.mosaic import Index, Pipeline, Ref, fetch, filled, kernel, product, swizzled

STAGES = 2
BLOCKS_WANTED = 128  # about one for each multiprocessor

type Carry = tuple[jax.Array, Softmax]  # with the weighted sum of the values so far


@jax.jit
def cache_attention(
    q: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array
) -> jax.Array:
    batch, kv_heads, capacity, dim = keys.shape
    group = q.shape[1] // kv_heads
    grouped = q.reshape(batch, kv_heads, group, dim)
    grouped = jnp.pad(grouped, ((0, 0), (0, 0), (0, -group % 8), (0, 0)))
    width = keys_per_step(dim)
    splits = max(1, min(capacity // width, BLOCKS_WANTED // (batch * kv_heads), 16))
    outputs, logsumexps = kernel(
        _attend_split,
        name="cache_attention",
        out_type=(
            jax.ShapeDtypeStruct((splits, *grouped.shape), jnp.float32),
            jax.ShapeDtypeStruct((splits, batch, kv_heads, ROWS), jnp.float32),
        ),
        grid=(batch, kv_heads, splits),
        grid_names=("batch", "heads", "splits"),
        scratch_types={
            "q_smem": swizzled((ROWS, dim), q.dtype),
            "q_arrived": plgpu.Barrier(),
            "pipeline": Pipeline.allocate([swizzled((STAGES, width, dim), q.dtype)] * 2),
            "out_smem": swizzled((ROWS, dim), jnp.float32),
        },
    )(grouped, keys, values, lengths)
    merged = _merge(list(outputs[..., :group, :]), list(logsumexps[..., :group, None]))
    return merged.astype(q.dtype).reshape(q.shape)


def _attend_split(
    q: Ref, keys: Ref, values: Ref, lengths: Ref, out: Ref, logsumexps: Ref, *,
    q_smem: Ref, q_arrived: Ref, pipeline: Pipeline, out_smem: Ref,
) -> None:  # fmt: skip
    splits, _, _, queries, dim = out.shape
    width = keys_per_step(dim)
    row, head, split = map(lax.axis_index, ("batch", "heads", "splits"))
    fetch(q.at[row, head], q_smem.at[:queries], q_arrived)
    length = jnp.minimum(lengths[row], keys.shape[2])
    steps = lax.div(length - split * width + splits * width - 1, splits * width)

    def sources(step: Index) -> list[Ref]:
        slots = pl.ds((step * splits + split) * width, width)
        return [keys.at[row, head, slots], values.at[row, head, slots]]

    def attend(step: jax.Array, wait: Callable[[], list[Ref]], carry: Carry) -> Carry:
        weighted, softmax = carry
        k, v = wait()
        scores = product(q_smem, k.T)
        columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=TILE)
        scores = jnp.where(columns < length - (step * splits + split) * width, scores, -jnp.inf)
        softmax, weights, rescale = softmax.update(scores, dim**-0.5)
        weighted *= along_rows(rescale, weighted)
        return _add_product(weighted, weights.astype(v.dtype), v), softmax

    start = filled((ROWS, dim), 0, TILE), Softmax.start(ROWS)
    weighted, softmax = pipeline.loop(
        steps, sources, attend, start, meanwhile=lambda: plgpu.barrier_wait(q_arrived)
    )
    # The rows past the queries were never written. What they hold stays in them, and is dropped.
    out_smem[...] = softmax.normalize(weighted)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem.at[:queries], out.at[split, row, head])
    logsumexps[split, row, head] = softmax.logsumexp()
    plgpu.wait_smem_to_gmem(0)


def _add_product(total: jax.Array, left: jax.Array, right: Ref) -> jax.Array:
    """In place: at head size 256 there are no registers for a second sum."""
    return pl.run_state(lambda acc: plgpu.wgmma(acc, left, right))(plgpu.ACC.init(total))


def _merge(outputs: list[jax.Array], logsumexps: list[jax.Array]) -> jax.Array:
    """Written split by split: XLA makes one kernel of that, and three of the same as reductions."""
    largest = functools.reduce(jnp.maximum, logsumexps)
    shares = [jnp.exp2(logsumexp - largest) for logsumexp in logsumexps]
    weighted = functools.reduce(jnp.add, map(jnp.multiply, shares, outputs))
    return weighted / functools.reduce(jnp.add, shares)
