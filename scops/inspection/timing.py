"""Timing a program by the clock, and measuring this device's roofline."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_ops.precision import dense_matmul
from scops.runtime import CUBLAS_ONLY

MOST_CALLS = 1000


class Limits(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, flops: float, nbytes: float) -> float:
        return max(flops / self.flops_per_second, nbytes / self.bytes_per_second)


def seconds_per_call(call: Callable[[], Any], duration: float) -> float:
    """The mean over about `duration` seconds. The host stays a call ahead of the device."""
    jax.block_until_ready([call(), call()])  # A GPU records its graphs in the second.
    before, last = call(), call()
    jax.block_until_ready(before)
    start = time.perf_counter()
    calls = 0
    while calls < 2 or (time.perf_counter() - start < duration and calls < MOST_CALLS):
        before, last = last, call()
        calls += 1
        jax.block_until_ready(before)
    seconds = time.perf_counter() - start
    jax.block_until_ready(last)
    return seconds / calls


def measure_limits(dtype: DTypeLike) -> Limits:
    """From one large matrix product, and reading an array that no cache holds."""
    side, words = (1024, 2**24) if jax.default_backend() == "cpu" else (8192, 2**28)
    matrix = jax.jit(
        lambda: jnp.sin(jnp.arange(side**2, dtype=jnp.float32)).reshape(side, side).astype(dtype)
    )()
    product = jax.jit(dense_matmul, compiler_options=CUBLAS_ONLY)
    array = jnp.ones(words)
    read = jax.jit(jnp.sum)
    flops = 2 * side**3 / seconds_per_call(lambda: product(matrix, matrix), 0.2)
    return Limits(flops, array.nbytes / seconds_per_call(lambda: read(array), 0.1))
