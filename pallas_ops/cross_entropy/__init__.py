"""The output projection and the cross-entropy as one op, which never holds all the logits.

It works through the rows in chunks, and takes each chunk's gradients while its logits are at hand. So the backward
pass only scales what the forward pass left, and no matmul is done twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal

from pallas_ops.cross_entropy import pallas, reference
from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.precision import contract, dense_matmul, floats
from pallas_ops.quantized import QuantizedWeight, expand

CHUNK_BYTES = 2**30  # of logits, about
CHUNK_UNIT = 256  # rows; cuBLAS would have other counts copied and padded
GAIN = 2.0**14  # lifts small probabilities clear of float16's underflow; divided out in float32

type RowKernel = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
type Gradients = tuple[jax.Array | None, jax.Array | None]


def linear_cross_entropy(
    x: jax.Array,
    head: jax.Array | QuantizedWeight,
    targets: jax.Array,
    mask: jax.Array,
    *,
    implementation: str = "auto",
) -> jax.Array:
    """The float32 sum of -log softmax(x @ head.T)[targets] over the positions where `mask` is set.

    x is [..., width] and head [vocabulary, width]. A head that is not differentiated costs no gradient. A target
    outside the vocabulary gives NaN, unless it is masked. `implementation` is auto, pallas or xla.
    """
    vocabulary, width = head.shape
    if x.shape != (*targets.shape, width) or mask.shape != targets.shape or not x.size:
        raise ValueError(
            f"x {x.shape}, head {head.shape}, targets {targets.shape} and mask {mask.shape} do not fit"
        )
    if mask.dtype != bool:
        raise ValueError(f"the mask must be of booleans, not of {mask.dtype}: it takes no weights")
    x = floats(x)
    obstacle = dtype_obstacle(x.dtype)
    if vocabulary % pallas.VOCABULARY_UNIT:
        obstacle = (
            obstacle
            or f"needs a vocabulary in multiples of {pallas.VOCABULARY_UNIT}, not {vocabulary}"
        )
    chosen = choose("cross-entropy", implementation, {"pallas": obstacle})
    if isinstance(head, QuantizedWeight):
        head = expand(head, jax.lax.stop_gradient(x))

    known = jnp.clip(targets, 0, vocabulary - 1).astype(jnp.int32)
    row_kernel = (pallas if chosen == "pallas" else reference).losses_and_gradients
    total = _total(
        row_kernel, (x.dtype, head.dtype), x.reshape(-1, width), head, known.ravel(), mask.ravel()
    )
    return total + jnp.where((mask & (known != targets)).any(), jnp.nan, 0)


def _sweep(
    row_kernel: RowKernel,
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    mask: jax.Array,
    *,
    dx: bool,
    d_head: bool,
) -> tuple[jax.Array, Gradients]:
    """The total loss, and GAIN times those of its gradients that are asked for."""
    head = head.astype(x.dtype)
    chunks = -(-len(x) * len(head) * x.dtype.itemsize // CHUNK_BYTES)
    size = -(-len(x) // (chunks * CHUNK_UNIT)) * CHUNK_UNIT
    total, head_sum = jnp.float32(0), None
    x_parts: list[jax.Array] = []
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        # The barrier makes XLA finish with one chunk's logits before it starts the next's.
        head, total, x_parts, head_sum = jax.lax.optimization_barrier(
            (head, total, x_parts, head_sum)
        )
        losses, d_logits = row_kernel(
            dense_matmul(x[rows], head), targets[rows], jnp.where(mask[rows], GAIN, 0)
        )
        total += jnp.where(mask[rows], losses, 0).sum()
        if dx:
            x_parts.append(contract("rv,vw->rw", d_logits, head))
        if d_head:
            part = contract("rv,rw->vw", d_logits, x[rows])
            head_sum = part if head_sum is None else head_sum + part
    return total, (jnp.concatenate(x_parts) if dx else None, head_sum)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _total(row_kernel: RowKernel, _: Any, *arrays: jax.Array) -> jax.Array:
    return _sweep(row_kernel, *arrays, dx=False, d_head=False)[0]


def _forward(
    row_kernel: RowKernel, _: Any, *primals: CustomVJPPrimal
) -> tuple[jax.Array, Gradients]:
    x, head, targets, mask = (primal.value for primal in primals)
    return _sweep(
        row_kernel, x, head, targets, mask, dx=primals[0].perturbed, d_head=primals[1].perturbed
    )


def _backward(
    _: RowKernel, dtypes: Any, gradients: Gradients, cotangent: jax.Array
) -> tuple[jax.Array | None, ...]:
    pairs = zip(gradients, dtypes, strict=True)
    scaled = (
        None if gradient is None else (gradient * (cotangent / GAIN)).astype(dtype)
        for gradient, dtype in pairs
    )
    return *scaled, None, None


_total.defvjp(_forward, _backward, symbolic_zeros=True)
