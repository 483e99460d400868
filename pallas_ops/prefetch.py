"""A hint that brings global memory into the L2 cache, so that a later read waits less."""

from typing import Any

from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_ops.mosaic import Ref, is_interpreted

MOST_BYTES = 16384  # of one request
# From jax 0.12 inline code must say that it will not write to an input.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def prefetch(memory: Ref) -> None:
    """Of contiguous memory that starts and ends at multiples of 16 bytes. It needs Hopper."""
    size = memory.size * memory.dtype.itemsize
    if is_interpreted() or not size:
        return

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,))
    def request(_: Any, memory: Any) -> None:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(64), mosaic.utils.memref_ptr(memory))
        is_elected = mosaic.single_thread_predicate(mosaic.ThreadSubset.WARPGROUP)
        requests = (
            f"@$1 cp.async.bulk.prefetch.L2.global [$0+{start}], {min(size - start, MOST_BYTES)};"
            for start in range(0, size, MOST_BYTES)
        )
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(
            void, [address, is_elected], "\n".join(requests), "l,b", has_side_effects=True
        )

    request(memory)
