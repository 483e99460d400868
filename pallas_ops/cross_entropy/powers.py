"""The head's product with the softmax's exponentials as its epilogue, so no pass reads the logits.

A row's gradient is its powers over their sum, with minus all the others at the target. The division
is left to the narrow side of the products that follow.

bfloat16 spans 2²⁵³, so for most models the logits need no maximum taken off. If any row's is too
far from zero, a second launch does the work again, with the maxima that the first found. Otherwise
that launch ends at once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.softmax import LOG2_E, TILE
from pallas_ops.cross_entropy.pallas import VOCABULARY_UNIT
from pallas_ops.fused import LEAST_ROWS, UNIT
from pallas_ops.fused.worker import CHUNK, DEPTH, Plan, Term, Worker
from pallas_ops.mosaic import Ref, kernel, load, spread, store
from pallas_ops.precision import contract

SAFE_MAXIMUM = 50  # Within this of zero, no power that counts leaves the range, nor any sum.


class Powers(NamedTuple):
    """As arrays, or as views of memory."""

    values: Any  # [rows, vocabulary], each exp(logit - its row's shift)
    sums: Any  # float32 [tiles, rows], without the target's, which would round the others away
    maxima: Any  # of the logits, likewise


def takes(x: jax.Array, head: jax.Array) -> bool:
    """No head that it takes is padded, and each is whole tiles."""
    is_even = not (len(x) % UNIT or x.shape[1] % DEPTH or len(head) % VOCABULARY_UNIT)
    return is_even and len(x) >= LEAST_ROWS and x.dtype == jnp.bfloat16


@jax.jit
def losses_and_gradients(
    x: jax.Array, head: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's loss, its gradient for the logits times the sum of its powers, and that sum."""
    powers = _powers(x, head, targets, jnp.zeros(len(x), jnp.float32))
    maxima = powers.maxima.max(axis=0)
    shifts = jnp.where(jnp.abs(maxima) > SAFE_MAXIMUM, maxima, 0)
    powers = _powers(x, head, targets, shifts, powers)

    others = powers.sums.sum(axis=0)
    target_logits = contract("rw,rw->r", x, head[targets]) - shifts
    at_targets = powers.values.at[jnp.arange(len(x)), targets]
    gradients = at_targets.set(-others.astype(x.dtype), unique_indices=True)
    # Only rounding in vast logits could take a sum below this.
    sums = jnp.maximum(others + jnp.exp(target_logits), math.exp(-SAFE_MAXIMUM))
    return jax.nn.softplus(jnp.log(others) - target_logits), gradients, sums


def _powers(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    shifts: jax.Array,
    unshifted: Powers | None = None,
) -> Powers:
    """They are written over the `unshifted`, unless all shifts are zero."""
    plan = Plan.of(takes_turns=True)
    is_wanted = (shifts.any(keepdims=True) | (unshifted is None)).astype(jnp.int32)

    def body(x: Ref, head: Ref, by_row: Any, is_wanted: Ref, out: Powers, **scratch: Ref) -> None:
        worker = Worker(plan, [Term(x, [head])], is_wanted=is_wanted[0], **scratch)
        worker.run(functools.partial(_finish_tile, worker, by_row, out))

    launch = functools.partial(kernel, body, scratch_types=plan.scratch(x.dtype), **plan.launch())
    # Without the barrier XLA folds slices into the call, and may then lose what it writes in place.
    *inputs, unshifted = lax.optimization_barrier(
        (x, head, (targets, shifts), is_wanted, unshifted)
    )
    if unshifted is None:
        values = jax.ShapeDtypeStruct((len(x), len(head)), x.dtype)
        by_tile = jax.ShapeDtypeStruct((len(head) // plan.columns, len(x)), jnp.float32)
        like = Powers(values, by_tile, by_tile)
        return launch(name="logit_powers", out_type=[like])(*inputs)[0]
    in_place = jax.tree.map(jax.new_ref, unshifted)
    launch(name="logit_powers_again", out_type=())(*inputs, in_place)
    return jax.tree.map(jax.freeze, in_place)


def _finish_tile(
    worker: Worker,
    by_row: tuple[Ref, Ref],
    out: Powers,
    top: jax.Array,
    start: jax.Array,
    multiply: Callable[[], jax.Array],
) -> None:
    rows, tile = pl.ds(top, worker.plan.rows), lax.div(start, worker.width)
    target, shift = (load(array.at[rows], TILE.reduce(1)) for array in by_row)
    logits = multiply()
    store(out.maxima.at[tile, rows], logits.max(axis=1))
    powers = jnp.exp2((logits - spread(shift, logits.shape, (0,), TILE)) * LOG2_E)
    columns = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=TILE)
    is_target = columns == spread(target - start, logits.shape, (0,), TILE)
    store(out.sums.at[tile, rows], jnp.where(is_target, 0, powers).sum(axis=1))
    powers = powers.astype(out.values.dtype)
    worker.send(
        (
            powers[y : y + CHUNK, x : x + CHUNK],
            out.values.at[pl.ds(top + y, CHUNK), pl.ds(start + x, CHUNK)],
        )
        for y, x in worker.corners()
    )
