"""The body of a persistent matmul: a sum of products, a tile at a time, for any epilogue.

One warpgroup of a block fetches, and two consume. They either share each tile, or take turns, so
that one's epilogue runs while the other has the tensor cores. Two blocks form a cluster, whose
tiles lie one above the other, and fetch their right operand once for both. The tensor cores
bound it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic import (
    SHARED_MEMORY,
    Index,
    Ref,
    fetch,
    in_one_warp,
    is_interpreted,
    multiprocessors,
    swizzled,
)

DEPTH = 64  # of a step
CHUNK = 64  # each side of what an epilogue takes at once
CONSUMERS = 2
OUTBOXES = 2  # of a consumer, which fills one while the other is sent
BAND = 2048  # rows, which the blocks go across together

type Visit = Callable[[jax.Array, jax.Array, Callable[[], jax.Array]], None]


class Term(NamedTuple):
    """`left` times each of `rights`, each for a sum of its own."""

    left: Any
    rights: Sequence[Any]


class Plan(NamedTuple):
    rows: int  # of a consumer's tile
    columns: int  # of all its sums, side by side
    takes_turns: bool
    cluster: int  # blocks
    transposed: bool  # A right operand is [depth, columns], and not [columns, depth].

    @classmethod
    def of(cls, *, takes_turns: bool, transposed: bool = False) -> "Plan":
        rows, columns = (128, 128) if takes_turns else (64, 256)
        return cls(rows, columns, takes_turns, 1 if is_interpreted() else 2, transposed)

    @property
    def block_rows(self) -> int:
        return self.rows * (1 if self.takes_turns else CONSUMERS)

    @property
    def workers(self) -> int:
        return multiprocessors() // self.cluster

    def launch(self) -> dict[str, Any]:
        blocks = {"grid": (self.workers,), "grid_names": ("workers",)}
        pairs = {"cluster": (self.cluster,), "cluster_names": ("pair",)}
        threads = {"num_threads": CONSUMERS + 1, "thread_name": "warpgroup"}
        return blocks | threads | (pairs if self.cluster > 1 else {})

    def scratch(self, dtype: DTypeLike, *, sums: int = 1, inboxes: int = 0) -> dict[str, Any]:
        """A worker's. It leaves room for each consumer to have so many more chunks."""
        room = SHARED_MEMORY - CONSUMERS * (OUTBOXES + inboxes) * CHUNK * CHUNK * 2
        stages = room // ((self.block_rows + self.columns) * DEPTH * 2)
        right = (DEPTH, self.columns) if self.transposed else (self.columns, DEPTH)
        readers = 1 if self.takes_turns else CONSUMERS
        in_pair = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",))
        empty: Callable[..., Any] = in_pair if self.cluster > 1 else plgpu.Barrier
        turns = stages * CONSUMERS // readers
        return {
            "left": swizzled((stages, self.block_rows, DEPTH), dtype),
            "right": swizzled((stages, *right), dtype),
            "outbox": swizzled((CONSUMERS, OUTBOXES, CHUNK, CHUNK), dtype),
            "full": plgpu.Barrier(num_arrivals=1 + sums, num_barriers=turns),
            "empty": empty(num_arrivals=readers, num_barriers=stages),
        }


@dataclasses.dataclass
class Worker:
    """One block, with its views of memory."""

    plan: Plan
    terms: Sequence[Term]
    left: Ref
    right: Ref
    outbox: Ref
    full: Ref
    empty: Ref
    is_wanted: Index = 1  # With 0 it does nothing.

    def run(self, visit: Visit) -> None:
        """`visit(top, start, multiply)` for each tile, whose float32 sums `multiply()` gives."""
        me = lax.axis_index("warpgroup")
        lax.cond(me == CONSUMERS, self._produce, lambda: self._consume(visit))

    def corners(self) -> list[tuple[int, int]]:
        """Of the chunks in a tile of one sum."""
        return [*itertools.product(range(0, self.plan.rows, CHUNK), range(0, self.width, CHUNK))]

    def send(self, chunks: Iterable[tuple[jax.Array, Ref]]) -> None:
        """Write each to its place in global memory."""
        me = lax.axis_index("warpgroup")
        for nth, (values, place) in enumerate(chunks):
            box = nth % OUTBOXES
            plgpu.wait_smem_to_gmem(OUTBOXES - 1, wait_read_only=True)
            self.outbox[me, box] = values
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self.outbox.at[me, box], place)
        assert box == OUTBOXES - 1, "the next tile would start in a box that is still being sent"

    @property
    def width(self) -> int:
        """Of a tile of each sum."""
        return self.plan.columns // len(self.terms[0].rights)

    @property
    def _stages(self) -> int:
        return self.left.shape[0]

    @property
    def _steps(self) -> int:
        return sum(term.left.shape[1] for term in self.terms) // DEPTH

    @property
    def _grid(self) -> tuple[int, int]:
        plan, (left, rights) = self.plan, self.terms[0]
        columns = rights[0].shape[1 if plan.transposed else 0]
        return left.shape[0] // (plan.block_rows * plan.cluster), columns // self.width

    def _count_tiles(self) -> jax.Array:
        (down, across), workers = self._grid, self.plan.workers
        count = lax.div(down * across - lax.axis_index("workers") + workers - 1, workers)
        return count * self.is_wanted

    def _corner(self, index: Index) -> tuple[jax.Array, jax.Array]:
        """Of this block's nth tile. Those in work at once share their operands, in the L2 cache."""
        plan, (down, across) = self.plan, self._grid
        band = min(BAND // (plan.block_rows * plan.cluster), down)
        nth = index * plan.workers + lax.axis_index("workers")
        top = lax.div(nth, band * across) * band
        nth, height = nth - top * across, jnp.minimum(band, down - top)
        row = top + lax.rem(nth, height)
        if plan.cluster > 1:
            row = row * plan.cluster + lax.axis_index("pair")
        return row * plan.block_rows, lax.div(nth, height) * self.width

    def _filled(self, slot: Index, index: Index) -> Ref:
        """A consumer may miss no phase of a barrier, so in turns each has its own."""
        if not self.plan.takes_turns:
            return self.full.at[slot]
        return self.full.at[lax.rem(index, CONSUMERS) * self._stages + slot]

    def _produce(self) -> None:
        plgpu.set_max_registers(40, action="decrease")

        def fetch_tile(index: jax.Array) -> None:
            turn, corner = index * self._steps, self._corner(index)
            for term in self.terms:
                steps = term.left.shape[1] // DEPTH
                pl.loop(0, steps)(functools.partial(self._fetch_step, index, corner, term, turn))
                turn += steps

        @in_one_warp
        def fetch_all() -> None:
            pl.loop(0, self._count_tiles())(fetch_tile)
            # No block may end while the other can still signal it.
            for slot in range(self._stages):
                wait = functools.partial(plgpu.barrier_wait, self.empty.at[slot])
                pl.when(slot < self._count_tiles() * self._steps)(wait)

    def _fetch_step(self, index: Index, corner: Any, term: Term, turn: Index, step: Index) -> None:
        plan, slot = self.plan, lax.rem(turn + step, self._stages)
        pl.when(turn + step >= self._stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        full, depth = self._filled(slot, index), pl.ds(step * DEPTH, DEPTH)
        rows, columns = pl.ds(corner[0], plan.block_rows), pl.ds(corner[1], self.width)
        fetch(term.left.at[rows, depth], self.left.at[slot], full)
        for nth, right in enumerate(term.rights):
            own = pl.ds(nth * self.width, self.width)
            plgpu.copy_gmem_to_smem(
                right.at[depth, columns] if plan.transposed else right.at[columns, depth],
                self.right.at[slot] if plan.transposed else self.right.at[slot, own],
                full,
                collective_axes="pair" if plan.cluster > 1 else None,
            )

    def _consume(self, visit: Visit) -> None:
        plan, me = self.plan, lax.axis_index("warpgroup")
        plgpu.set_max_registers(232, action="increase")
        tiles = self._count_tiles()
        if plan.takes_turns:
            tiles = lax.div(tiles - me + CONSUMERS - 1, CONSUMERS)

        @pl.loop(0, tiles)
        def visit_tile(index: jax.Array) -> None:
            index = index * CONSUMERS + me if plan.takes_turns else index
            first_row = 0 if plan.takes_turns else me * plan.rows
            top, start = self._corner(index)
            visit(top + first_row, start, functools.partial(self._multiply, index, first_row))

        plgpu.wait_smem_to_gmem(0)

    def _multiply(self, index: jax.Array, first_row: Index) -> jax.Array:
        plan, first = self.plan, index * self._steps

        def release(step: Index) -> None:
            plgpu.barrier_arrive(self.empty.at[lax.rem(first + step, self._stages)])

        def add_steps(total: Ref) -> jax.Array:
            @pl.loop(0, self._steps)
            def add_step(step: jax.Array) -> None:
                slot = lax.rem(first + step, self._stages)
                plgpu.barrier_wait(self._filled(slot, index))
                left, right = self.left.at[slot, pl.ds(first_row, plan.rows)], self.right.at[slot]
                plgpu.wgmma(total, left, right if plan.transposed else right.T)
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: release(step - 1))

            return total[...]

        total = pl.run_scoped(add_steps, plgpu.ACC((plan.rows, plan.columns)))
        release(self._steps - 1)
        return total
