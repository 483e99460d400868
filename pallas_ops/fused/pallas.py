"""A sum of matrix products with an elementwise epilogue, in one kernel."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.softmax import TILE
from pallas_ops.fused.inlining import inlined
from pallas_ops.fused.worker import CHUNK, CONSUMERS, Plan, Term, Worker
from pallas_ops.mosaic import Ref, fetch, kernel, swizzled

type Epilogue = Callable[..., Sequence[jax.Array]]


def unchanged(*sums: jax.Array) -> Sequence[jax.Array]:
    return sums


@functools.partial(jax.jit, static_argnames=("epilogue", "transposed"))
def multiply(
    terms: Sequence[Term],
    extras: Sequence[jax.Array] = (),
    *,
    epilogue: Epilogue = unchanged,
    transposed: bool = False,
) -> list[jax.Array]:
    """`epilogue(*sums, *extras)`, whose first results are written over the extras.

    A right operand is [columns, depth], or if `transposed` [depth, columns]. Rows and columns come
    in multiples of 256, and depths in multiples of 64.
    """
    left, rights = terms[0]
    like = jax.ShapeDtypeStruct((len(left), rights[0].shape[1 if transposed else 0]), left.dtype)
    results = len(jax.eval_shape(epilogue, *[like] * (len(rights) + len(extras))))
    plan = Plan.of(takes_turns=epilogue is not unchanged, transposed=transposed)

    def body(terms: Any, extras: Any, outs: Any, inbox: Ref, arrived: Ref, **scratch: Ref) -> None:
        worker, fetched = Worker(plan, terms, **scratch), Extras(extras, inbox, arrived)
        worker.run(functools.partial(_finish_tile, worker, epilogue, fetched, extras + outs))

    scratch = plan.scratch(like.dtype, sums=len(rights), inboxes=len(extras)) | {
        "inbox": swizzled((CONSUMERS, len(extras), CHUNK, CHUNK), like.dtype) if extras else None,
        "arrived": plgpu.Barrier(num_arrivals=len(extras) or 1, num_barriers=CONSUMERS),
    }
    name = "gated_matmul_backward" if extras else "gated_matmul" if rights[1:] else "fused_matmul"
    out_type = [[like] * (results - len(extras))]
    launch = kernel(body, name=name, out_type=out_type, scratch_types=scratch, **plan.launch())
    # Without the barrier XLA may lose the write.
    in_place = [jax.new_ref(extra) for extra in lax.optimization_barrier(extras)]
    [outs] = launch(terms, in_place)
    return [*map(jax.freeze, in_place), *outs]


class Extras(NamedTuple):
    """What the epilogue reads beside the sums. Each consumer fetches its own, a chunk ahead."""

    arrays: Sequence[Ref]
    inbox: Ref
    arrived: Ref

    def fetch(self, place: Any) -> None:
        me = lax.axis_index("warpgroup")
        for nth, array in enumerate(self.arrays):
            fetch(array.at[place], self.inbox.at[me, nth], self.arrived.at[me])

    def read(self, after: Any) -> list[jax.Array]:
        """The chunks that were last fetched. Then those at the place `after` are."""
        if not self.arrays:
            return []
        me = lax.axis_index("warpgroup")
        plgpu.barrier_wait(self.arrived.at[me])
        values = [plgpu.load(self.inbox.at[me, n], layout=TILE) for n in range(len(self.arrays))]
        plgpu.commit_smem()  # Every warp must have read them.
        if after:
            self.fetch(after)
        return values


def _finish_tile(
    worker: Worker,
    epilogue: Epilogue,
    extras: Extras,
    outs: Sequence[Ref],
    top: jax.Array,
    start: jax.Array,
    multiply: Callable[[], jax.Array],
) -> None:
    corners = worker.corners()
    places = [(pl.ds(top + y, CHUNK), pl.ds(start + x, CHUNK)) for y, x in corners]
    extras.fetch(places[0])
    total = multiply().astype(outs[0].dtype)

    def chunks() -> Iterator[tuple[jax.Array, Ref]]:
        for (y, x), place, after in itertools.zip_longest(corners, places, places[1:]):
            starts = range(x, total.shape[1], worker.width)
            sums = [total[y : y + CHUNK, at : at + CHUNK] for at in starts]
            results = inlined(epilogue, *sums, *extras.read(after))
            yield from zip(results, (out.at[place] for out in outs), strict=True)

    worker.send(chunks())
