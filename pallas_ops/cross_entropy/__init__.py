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
from pallas_ops.precision import contract, dense_matmul
from pallas_ops.quantized import QuantizedWeight, expand

CHUNK_BYTES = 2**30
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
    if x.shape != (*targets.shape, width) or mask.shape != targets.shape:
        raise ValueError(f"x {x.shape}, head {head.shape}, targets {targets.shape} and mask {mask.shape} do not fit")
    obstacle = dtype_obstacle(x.dtype)
    if vocabulary % pallas.VOCABULARY_UNIT:
        obstacle = obstacle or f"needs a vocabulary in multiples of {pallas.VOCABULARY_UNIT}, not {vocabulary}"
    chosen = choose("cross-entropy", implementation, {"pallas": obstacle})
    if isinstance(head, QuantizedWeight):
        head = expand(head, jax.lax.stop_gradient(x), chosen)

    chunks = -(-targets.size * vocabulary * x.dtype.itemsize // CHUNK_BYTES)
    chunks = next((n for n in range(chunks, 2 * chunks) if targets.size % n == 0), chunks)

    def chunked(array: jax.Array) -> jax.Array:
        rows = array.reshape(targets.size, *array.shape[targets.ndim :])
        padded = jnp.pad(rows, [(0, -len(rows) % chunks)] + [(0, 0)] * (rows.ndim - 1))
        return padded.reshape(chunks, -1, *rows.shape[1:])

    known, mask = jnp.clip(targets, 0, vocabulary - 1).astype(jnp.int32), mask.astype(bool)
    row_kernel = (pallas if chosen == "pallas" else reference).losses_and_gradients
    total = _total(row_kernel, (x.dtype, head.dtype), chunked(x), head, chunked(known), chunked(mask))
    return total + jnp.where((mask & (known != targets)).any(), jnp.nan, 0)


def _sweep(
    row_kernel: RowKernel, x: jax.Array, head: jax.Array, targets: jax.Array, mask: jax.Array, *, dx: bool, d_head: bool
) -> tuple[jax.Array, Gradients]:
    """The total loss, and GAIN times those of its gradients that are asked for."""
    head = head.astype(x.dtype)

    def visit(head_sum: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, tuple[jax.Array, jax.Array | None]]:
        x, targets, mask = chunk
        losses, d_logits = row_kernel(dense_matmul(x, head), targets, jnp.where(mask, GAIN, 0))
        head_sum = head_sum + contract("rv,rw->vw", d_logits, x) if d_head else None
        return head_sum, (jnp.where(mask, losses, 0), contract("rv,vw->rw", d_logits, head) if dx else None)

    start = jnp.zeros(head.shape, jnp.float32) if d_head else None
    head_sum, (losses, x_gradient) = jax.lax.scan(visit, start, (x, targets, mask))
    return losses.sum(), (x_gradient, head_sum)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _total(row_kernel: RowKernel, _: Any, *arrays: jax.Array) -> jax.Array:
    return _sweep(row_kernel, *arrays, dx=False, d_head=False)[0]


def _forward(row_kernel: RowKernel, _: Any, *primals: CustomVJPPrimal) -> tuple[jax.Array, Gradients]:
    wanted = {"dx": primals[0].perturbed, "d_head": primals[1].perturbed}
    return _sweep(row_kernel, *(primal.value for primal in primals), **wanted)


def _backward(_: RowKernel, dtypes: Any, gradients: Gradients, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    pairs = zip(gradients, dtypes, strict=True)
    scaled = (None if gradient is None else (gradient * (cotangent / GAIN)).astype(dtype) for gradient, dtype in pairs)
    return *scaled, None, None


_total.defvjp(_forward, _backward, symbolic_zeros=True)
