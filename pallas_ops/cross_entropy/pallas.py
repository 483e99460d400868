"""Each row's cross-entropy, and its gradient written over the logits.

A block of four or eight warpgroups takes one row. Each warp has a quarter of it, which the warpgroups share out in
runs. A first sweep finds the log-sum-exp, and a second writes the gradient. So few rows are in flight that the second
sweep finds its row in the L2 cache. Memory bounds it: the logits are read once and written once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.softmax import FLOOR, LOG2_E
from pallas_ops.mosaic import Index, Ref, filled, kernel, load, spread, store, tiled

VOCABULARY_UNIT = 128
WARPS, RUN = 4, 512
PER_WARP = tiled(warps=(WARPS, 1), lanes=(1, 32), vector=8).reduce(1)


def run_layout(size: int) -> Any:
    return tiled(warps=(WARPS, 1), lanes=(1, 32), vector=math.gcd(8, size // 32))


@jax.jit
def losses_and_gradients(
    logits: jax.Array, targets: jax.Array, gains: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """-log softmax(logits)[target] for each row, and that row's gain times its gradient."""
    rows, quarter = len(logits), logits.shape[1] // WARPS
    warpgroups = 8 if quarter > 32 * RUN else 4
    runs, tail = divmod(quarter, RUN)

    def body(logits: Ref, targets: Ref, gains: Ref, losses: Ref, partial: Ref, shared: Ref) -> None:
        row, me = lax.axis_index("rows"), lax.axis_index("warpgroup")
        target = targets[row]
        chosen = logits[row, lax.div(target, quarter), lax.rem(target, quarter)].astype(jnp.float32)

        def sweep[Carry](visit: Callable[[Ref, Index, Carry], Carry], carry: Carry) -> Carry:
            def visit_run(round: jax.Array, carry: Carry) -> Carry:
                start = (round * warpgroups + me) * RUN
                return visit(logits.at[row, :, pl.ds(start, RUN)], start, carry)

            if runs:
                carry = lax.fori_loop(
                    0, lax.div(runs - me + warpgroups - 1, warpgroups), visit_run, carry
                )
            if tail:
                visit_tail = functools.partial(visit, logits.at[row, :, runs * RUN :], runs * RUN)
                carry = lax.cond(me == runs % warpgroups, visit_tail, lambda same: same, carry)
            return carry

        def add_run(
            run: Ref, _: Index, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            layout = run_layout(run.shape[1])
            values = load(run, layout).astype(jnp.float32)
            peak = jnp.maximum(carry[0], values.max(axis=1) * LOG2_E)
            weights = jnp.exp2(values * LOG2_E - spread(peak, run.shape, (0,), layout))
            return peak, carry[1] * jnp.exp2(carry[0] - peak) + weights.sum(axis=1)

        peak, total = sweep(
            add_run, (filled((WARPS,), FLOOR, PER_WARP), filled((WARPS,), 0, PER_WARP))
        )
        partial[pl.ds(me * WARPS, WARPS)] = peak + jnp.log2(jnp.maximum(total, 1e-30))
        plgpu.barrier_arrive(shared)
        plgpu.barrier_wait(shared)
        parts = load(partial, tiled(warps=(1,), lanes=(warpgroups * WARPS,), vector=1))
        log_total = parts.max() + jnp.log2(jnp.exp2(parts - parts.max()).sum())
        gain = gains[row]

        def write_run(run: Ref, start: Index, _: None) -> None:
            layout = run_layout(run.shape[1])
            weights = jnp.exp2(load(run, layout).astype(jnp.float32) * LOG2_E - log_total)
            warp, column = (
                plgpu.broadcasted_iota(jnp.int32, run.shape, axis, layout=layout) for axis in (0, 1)
            )
            is_target = warp * quarter + column == target - start
            store(run, (jnp.where(is_target, weights - 1, weights) * gain).astype(run.dtype))

        sweep(write_run, None)

        @pl.when(me == 0)
        def write_loss() -> None:
            losses[row] = log_total / LOG2_E - chosen

    # XLA folds a slice into the call that reads it, and then loses what the call writes in place. It makes such
    # slices itself, of a product that it has padded or merged with another.
    logits, targets, gains = lax.optimization_barrier((logits, targets, gains))
    in_place = jax.new_ref(logits.reshape(rows, WARPS, quarter))
    losses = kernel(
        body,
        name="cross_entropy",
        out_type=jax.ShapeDtypeStruct((rows,), jnp.float32),
        grid=(rows,),
        grid_names=("rows",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        scratch_types=[
            plgpu.SMEM((warpgroups * WARPS,), jnp.float32),
            plgpu.Barrier(num_arrivals=warpgroups),
        ],
    )(in_place, targets, gains)
    return losses, jax.freeze(in_place).reshape(logits.shape)
