"""What every Mosaic GPU kernel here shares: the launch, layouts and pipelines of copies."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import gpu

type Ref = Any  # Pallas has no public type for a view of memory
type Index = int | jax.Array

SHARED_MEMORY = 226 * 1024  # of a block, less its barriers


def kernel(body: Callable[..., None], *, name: str, **launch: Any) -> Callable[..., Any]:
    """`plgpu.kernel`, with layouts spelled out and with no barrier but those written.

    So a barrier or `commit_smem` must come between a store to shared memory and another warp's
    read of it.
    """
    params = plgpu.CompilerParams(
        approx_math=True,
        unsafe_no_auto_barriers=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    return plgpu.kernel(body, compiler_params=params, kernel_name=name, **launch)


class Specialized(Protocol):
    """One block of a warp-specialized kernel, made from its views of memory."""

    def produce(self) -> None: ...
    def consume(self, me: jax.Array) -> None: ...


def persistent(
    make_worker: Callable[..., Specialized],
    *,
    consumers: int,
    blocks: int | None = None,
    registers: tuple[int, int] | None = None,
    **launch: Any,
) -> Callable[..., Any]:
    """By default a block for each multiprocessor. Its last warpgroup produces for the rest.

    Given the `registers` of a producer's thread and of a consumer's, one warp alone produces.
    """

    def body(*arrays: Any, **scratch: Any) -> None:
        worker = make_worker(*arrays, **scratch)
        me = lax.axis_index("warpgroup")

        def produce() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="decrease")
                in_one_warp(worker.produce)
            else:
                worker.produce()

        def consume() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="increase")
            worker.consume(me)
            plgpu.wait_smem_to_gmem(0)

        # One branch, not two `pl.when`: if the producer's lone warp could reach the other code,
        # ptxas would take that code for divergent, and may then wait after every wgmma.
        lax.cond(me == consumers, produce, consume)

    return kernel(
        body,
        grid=(blocks or multiprocessors(),),
        grid_names=("workers",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        **launch,
    )


def is_interpreted() -> bool:
    """Whether the kernel being traced will run in `plgpu.force_gpu_interpret_mode`."""
    return bool(_empty_kernel.trace().jaxpr.eqns[0].params["interpret"])


@jax.jit
def _empty_kernel() -> jax.Array:
    """JAX has no public way to read the interpret mode, but a traced kernel records it."""
    return pl.pallas_call(lambda out: None, jax.ShapeDtypeStruct((1,), jnp.int32))()


def multiprocessors() -> int:
    """How many blocks fill the card. The interpreter gets one: it sees false races between them."""
    return 1 if is_interpreted() else getattr(jax.local_devices()[0], "core_count", 132)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, line: int = 128) -> Any:
    """Shared memory in lines of so many bytes, which tensor cores read without bank conflicts."""
    tile = (8, line // jnp.dtype(dtype).itemsize)
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(line)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def for_steps_of(width: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Swizzled shared memory for products that sum over only `width` keys or queries.

    A product sums over whole swizzles, and its operands must have the same one.
    """
    return swizzled(shape, dtype, min(2 * width, 128))


def tiled(*, warps: tuple[int, ...], lanes: tuple[int, ...], vector: int) -> Any:
    """A register layout, from how many of the 4 warps and of their 32 lanes go along each axis.

    Each thread holds `vector` neighbours on the last axis. Spare warps and lanes hold copies.
    """

    def copies(times: int) -> list[Any]:
        return [plgpu.Replicated(times)] * (times > 1)

    rank = len(warps)
    thread_tile = (1,) * (rank - 1) + (vector,)
    warp_tile = tuple(count * size for count, size in zip(lanes, thread_tile, strict=True))
    tile = tuple(count * size for count, size in zip(warps, warp_tile, strict=True))
    layout = mosaic.TiledLayout(
        plgpu.Tiling((tile, warp_tile, thread_tile)),
        warp_dims=(*copies(4 // math.prod(warps)), *range(-3 * rank, -2 * rank)),
        lane_dims=(*copies(32 // math.prod(lanes)), *range(-2 * rank, -rank)),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def load(memory: Ref, layout: Any) -> jax.Array:
    """Read plain memory, global or shared, straight into `layout`."""
    return plgpu.load(memory, layout=layout, optimized=False)


def store(memory: Ref, value: jax.Array) -> None:
    """Write registers to plain memory. From jax 0.12 an assignment takes only whole cache lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(memory, value, optimized=False)
    else:
        memory[...] = value


def fetch(source: Ref, buffer: Ref, barrier: Ref, *, is_in_bounds: bool = True) -> None:
    """Start a copy to shared memory. A contiguous one in bounds is cheap: it has no tensor map."""
    mode = plgpu.OOBFillMode.PROMISE_IN_BOUNDS if is_in_bounds else plgpu.OOBFillMode.ZEROS
    plgpu.copy_gmem_to_smem(source, buffer, barrier, oob_mode=mode)


def filled(
    shape: tuple[int, ...], value: float, layout: Any, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """A constant in registers. A loop's carry needs its layout from the start."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def spread(
    vector: jax.Array, shape: tuple[int, ...], axes: tuple[int, ...], layout: Any
) -> jax.Array:
    """Broadcast `vector` along `axes` of `shape`. No data moves: its layout is `layout` reduced."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, axes), layout)


def when(condition: jax.Array | bool) -> Callable[[Callable[[], None]], None]:
    """`pl.when`, whose cast of the condition would start ptxas, only to ask for its version.

    It is for the kernels that a chat waits for. It does not lower within a single warp.
    """
    if isinstance(condition, bool):
        return pl.when(condition)
    return lambda action: lax.switch(jnp.where(condition, 1, 0), [lambda: None, action])


def in_one_warp(fetch: Callable[[], None]) -> None:
    """One warp is enough to start copies."""
    plgpu.warp_map(lambda warp: pl.when(warp == 0)(fetch))


def meet(barrier: Ref) -> None:
    """Wait for all the block's warpgroups, by an instruction that every card has.

    Only the interpreter uses `barrier`, which expects one arrival from each.
    """
    if is_interpreted():
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
    else:
        plgpu.inline_mgpu()(_synchronize)()


def _synchronize(_: Any) -> None:
    gpu.barrier()


def not_hoisted(index: jax.Array) -> jax.Array:
    """Keep the compiler from moving every address made from `index` out of a loop, to spill it."""
    return lax.optimization_barrier(index)


def products(*pairs: tuple[Ref, Ref]) -> Sequence[jax.Array]:
    """`left @ right` in float32 for each pair. All are started before the first is awaited."""

    def multiply(*accumulators: Ref) -> Sequence[jax.Array]:
        for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, left, right)
        return [accumulator[...] for accumulator in accumulators]

    shapes = [(left.shape[0], right.shape[1]) for left, right in pairs]
    return pl.run_scoped(multiply, *map(plgpu.ACC, shapes))


def product(left: Ref, right: Ref) -> jax.Array:
    return products((left, right))[0]


def set_accumulator(accumulator: Ref, value: jax.Array) -> None:
    if is_interpreted():  # The interpreter lacks this op, and keeps accumulators in plain memory.
        jax.ref.set(accumulator, ..., value)
    else:
        accumulator[...] = value


def store_through(staging: Ref, value: jax.Array, destination: Ref, *, add: bool = False) -> None:
    """Send registers to global memory by the copy engine. End with `wait_smem_to_gmem(0)`."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    staging[...] = value
    plgpu.commit_smem()
    if add and is_interpreted():  # The interpreter's copy engine cannot add.
        destination[...] += staging[...]
    else:
        plgpu.copy_smem_to_gmem(staging, destination, reduction_op="add" if add else None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pipeline:
    """Buffers that a warpgroup fills for itself, some steps ahead of reading them."""

    buffers: Any  # a tree of shared memory, each leaf [warpgroups * stages, ...]
    arrived: Ref
    warpgroups: int = field(metadata={"static": True})

    @classmethod
    def allocate(cls, buffers: Any, warpgroups: int = 1) -> "Pipeline":
        leaves = jax.tree.leaves(buffers)
        arrived = plgpu.Barrier(num_arrivals=len(leaves), num_barriers=leaves[0].shape[0])
        return cls(buffers, arrived, warpgroups)

    def loop[Carry](
        self,
        steps: Index,
        sources: Callable[[Index], Any],
        visit: Callable[[jax.Array, Callable[[], Any], Carry], Carry],
        carry: Carry,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Carry:
        """A `fori_loop` of `visit(step, wait, carry)`, where `wait()` gives the step's buffers.

        `sources(step)` is the global memory to copy, in a tree like the buffers'. `meanwhile` runs
        while the first copies are under way.
        """
        stages = self.arrived.shape[0] // self.warpgroups
        first_slot = lax.axis_index("warpgroup") * stages if self.warpgroups > 1 else 0

        def start(step: Index, slot: Index) -> None:
            jax.tree.map(
                lambda buffer, source: fetch(source, buffer.at[slot], self.arrived.at[slot]),
                self.buffers,
                sources(step),
            )

        def run_step(step: jax.Array, carry: Carry) -> Carry:
            slot = first_slot + lax.rem(step, stages)

            def wait() -> Any:
                plgpu.barrier_wait(self.arrived.at[slot])
                return jax.tree.map(lambda buffer: buffer.at[slot], self.buffers)

            carry = visit(step, wait, carry)

            @when(step + stages < steps)
            def refill() -> None:
                plgpu.commit_smem()  # Every warp must have read the slot before it is overwritten.
                start(step + stages, slot)

            return carry

        for step in range(stages):
            when(step < steps)(functools.partial(start, step, first_slot + step))
        meanwhile()
        return lax.fori_loop(0, steps, run_step, carry)


def direct_loop[Carry](
    steps: Index,
    sources: Callable[[Index], Any],
    visit: Callable[[jax.Array, Callable[[], Any], Carry], Carry],
    carry: Carry,
) -> Carry:
    """`Pipeline.loop` for cards without a copy engine: `wait()` gives global memory itself."""
    return lax.fori_loop(
        0, steps, lambda step, so_far: visit(step, lambda: sources(step), so_far), carry
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ring:
    """The barriers of buffers that one warpgroup fills for others. Turn n uses slot n % stages."""

    full: Ref
    empty: Ref

    @classmethod
    def allocate(cls, stages: int, *, copies: int, readers: int) -> "Ring":
        return cls(
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.Barrier(num_arrivals=readers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.full.shape[0]

    def slot(self, turn: Index) -> jax.Array:
        return lax.rem(turn, self.stages)

    def fill(self, turn: Index, *copies: tuple[Ref, Ref], is_in_bounds: bool = True) -> None:
        """Once the slot is free, start each copy from global memory to that slot of its buffer."""
        slot = self.slot(turn)
        pl.when(turn >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        for source, buffer in copies:
            fetch(source, buffer.at[slot], self.full.at[slot], is_in_bounds=is_in_bounds)

    def drain(self, turns: Index) -> None:
        """Wait for the last releases: a kernel may not end with arrivals that nobody saw."""
        for slot in range(self.stages):
            pl.when(slot < turns)(functools.partial(plgpu.barrier_wait, self.empty.at[slot]))

    def wait(self, turn: Index) -> jax.Array:
        """Wait for the data of `turn`, and return its slot."""
        slot = self.slot(turn)
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def release(self, turn: Index) -> None:
        plgpu.barrier_arrive(self.empty.at[self.slot(turn)])
