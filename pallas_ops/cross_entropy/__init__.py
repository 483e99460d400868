"""The output projection and the cross-entropy as one op, which never holds all the logits.

A sweep works through the rows in chunks, and takes a chunk's gradients while its logits are at
hand. A row's gradient for x can be weighted afterwards, but the head's is a sum over the rows, so
it needs their weights beforehand. `linear_cross_entropy` knows them, and sweeps once.
`token_log_probs` learns them in the backward pass, and sweeps again there if the head is trained.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal

from pallas_ops.cross_entropy import pallas, powers, reference
from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.precision import contract, dense_matmul, floats
from pallas_ops.quantized import QuantizedWeight, expand

CHUNK_BYTES = 2**30  # of logits, about
CHUNK_UNIT = 256  # rows; cuBLAS would have other counts copied and padded
LOSS_SCALE = 2.0**14  # lifts small probabilities clear of float16's underflow

type RowKernel = Callable[
    [jax.Array, jax.Array, jax.Array, float | None], tuple[jax.Array, jax.Array]
]


def token_log_probs(
    x: jax.Array,
    head: jax.Array | QuantizedWeight,
    targets: jax.Array,
    *,
    cap: float | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """log softmax(x @ head.T)[targets] from float32 logits, shaped like `targets`.

    x is [..., width] and head [vocabulary, width]. A target outside the vocabulary gives NaN.
    With `cap`, the logits become cap * tanh(logits / cap). `implementation` is auto, pallas or xla.
    """
    setup, rows, head, known = _prepare(x, head, targets, cap, implementation, jnp.float32)
    losses = _losses(setup, rows, head, known.ravel()).reshape(targets.shape)
    return jnp.where(known == targets, -losses, jnp.nan)


def linear_cross_entropy(
    x: jax.Array,
    head: jax.Array | QuantizedWeight,
    targets: jax.Array,
    mask: jax.Array,
    *,
    cap: float | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """The sum of `-token_log_probs` where `mask` is set, with no matmul done twice.

    Its logits may be rounded to the dtype of x, which averages out in a sum. A head that is not
    differentiated costs no gradient. A target outside the vocabulary gives NaN, unless masked.
    """
    if mask.shape != targets.shape:
        raise ValueError(f"targets {targets.shape} and mask {mask.shape} do not fit")
    if mask.dtype != bool:
        raise ValueError(f"the mask must be of booleans, not of {mask.dtype}: it takes no weights")
    setup, rows, head, known = _prepare(x, head, targets, cap, implementation, x.dtype)
    total = _total(setup, rows, head, known.ravel(), mask.ravel())
    return total + jnp.where((mask & (known != targets)).any(), jnp.nan, 0)


class Setup(NamedTuple):
    """What both passes know while they are traced."""

    row_kernel: RowKernel
    vocabulary_unit: int  # The head is padded to a multiple of this.
    x_dtype: Any
    head_dtype: Any
    logit_dtype: Any
    cap: float | None
    is_fused: bool  # The softmax is the epilogue of the product.


class Sweep(NamedTuple):
    """Each row's loss, and LOSS_SCALE times the weighted sum's gradients, if asked for. Float32."""

    losses: jax.Array
    dx: jax.Array | None
    d_head: jax.Array | None


def _prepare(
    x: jax.Array,
    head: jax.Array | QuantizedWeight,
    targets: jax.Array,
    cap: float | None,
    implementation: str,
    logit_dtype: Any,
) -> tuple[Setup, jax.Array, jax.Array, jax.Array]:
    """The setup, x as [rows, width], a dense head, and the targets clipped to the vocabulary."""
    vocabulary, width = head.shape
    if x.shape != (*targets.shape, width) or not x.size:
        raise ValueError(f"x {x.shape}, head {head.shape} and targets {targets.shape} do not fit")
    reference.check_cap(cap)
    x = floats(x)
    chosen = choose("cross-entropy", implementation, {"pallas": dtype_obstacle(x.dtype)})
    row_kernel = (pallas if chosen == "pallas" else reference).losses_and_gradients
    unit = pallas.VOCABULARY_UNIT if chosen == "pallas" else 1
    if isinstance(head, QuantizedWeight):
        head = expand(head, jax.lax.stop_gradient(x), chosen)
    known = jnp.clip(targets, 0, vocabulary - 1).astype(jnp.int32)
    x = x.reshape(-1, width)
    is_plain = cap is None and logit_dtype == x.dtype
    is_fused = chosen == "pallas" and is_plain and powers.takes(x, head)
    setup = Setup(row_kernel, unit, x.dtype, head.dtype, jnp.dtype(logit_dtype), cap, is_fused)
    return setup, x, head, known


def _sweep(
    setup: Setup,
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array | float = 1.0,
    *,
    dx: bool = False,
    d_head: bool = False,
) -> Sweep:
    """The rows' `weights` must lie within 1 of zero, or float16 overflows."""
    vocabulary = len(head)
    head = jnp.pad(head.astype(x.dtype), ((0, -vocabulary % setup.vocabulary_unit), (0, 0)))
    scales = jnp.full(len(x), LOSS_SCALE, jnp.float32) * weights
    chunks = _chunks(len(x) * len(head) * setup.logit_dtype.itemsize, d_head)
    size = -(-len(x) // (chunks * CHUNK_UNIT)) * CHUNK_UNIT
    losses: list[jax.Array] = []
    x_parts: list[jax.Array] = []
    factors: list[jax.Array] = []
    head_sum = None
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        # The barrier makes XLA finish with one chunk's logits before it starts the next's.
        head, losses, x_parts, head_sum = jax.lax.optimization_barrier(
            (head, losses, x_parts, head_sum)
        )
        own = x[rows], targets[rows], scales[rows]
        loss, d_logits, factor = _chunk(setup, head, vocabulary, *own)
        losses.append(loss)
        factors.append(factor[:, None])
        if dx:
            x_parts.append(contract("rv,vw->rw", d_logits, head))
        if d_head:
            weighted = (x[rows] * factors[-1]).astype(x.dtype)
            part = contract("rv,rw->vw", d_logits, weighted)[:vocabulary]
            head_sum = part if head_sum is None else head_sum + part
    x_sum = jnp.concatenate(x_parts) * jnp.concatenate(factors) if dx else None
    return Sweep(jnp.concatenate(losses), x_sum, head_sum)


def _chunk(
    setup: Setup,
    head: jax.Array,
    vocabulary: int,
    x: jax.Array,
    targets: jax.Array,
    scales: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows' losses, and their scaled gradients for the logits, but for each row's factor."""
    if setup.is_fused:
        losses, d_logits, sums = powers.losses_and_gradients(x, head, targets)
        return losses, d_logits, scales / sums
    logits = dense_matmul(x, head, setup.logit_dtype)
    if len(head) > vocabulary:
        logits = logits.at[:, vocabulary:].set(-jnp.inf)
    losses, d_logits = setup.row_kernel(logits, targets, scales, setup.cap)
    return losses, d_logits.astype(x.dtype), jnp.ones_like(scales)


def _chunks(logit_bytes: int, d_head: bool) -> int:
    """Each chunk adds to the whole of the head's gradient. Without one, more of them cost little.

    A small batch is cut finer still, since it is usually small for want of memory.
    """
    parts = 1 if d_head else 2 if logit_bytes > CHUNK_BYTES else 4
    return -(-logit_bytes * parts // CHUNK_BYTES)


def _unscaled(gradient: jax.Array | None, factor: jax.Array, dtype: Any) -> jax.Array | None:
    return None if gradient is None else (gradient * (factor / LOSS_SCALE)).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(
    setup: Setup, x: jax.Array, head: jax.Array, targets: jax.Array, mask: jax.Array
) -> jax.Array:
    return _sweep(setup, x, head, targets).losses.sum(where=mask)


def _total_forward(setup: Setup, *primals: CustomVJPPrimal) -> tuple[jax.Array, Any]:
    x, head, targets, mask = (primal.value for primal in primals)
    losses, dx, d_head = _sweep(
        setup, x, head, targets, mask, dx=primals[0].perturbed, d_head=primals[1].perturbed
    )
    return losses.sum(where=mask), (dx, d_head)


def _total_backward(setup: Setup, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    dx, d_head = saved
    dx = _unscaled(dx, cotangent, setup.x_dtype)
    return dx, _unscaled(d_head, cotangent, setup.head_dtype), None, None


_total.defvjp(_total_forward, _total_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(setup: Setup, x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    return _sweep(setup, x, head, targets).losses


def _losses_forward(setup: Setup, *primals: CustomVJPPrimal) -> tuple[jax.Array, Any]:
    inputs = [primal.value for primal in primals]
    losses, dx, _ = _sweep(setup, *inputs, dx=primals[0].perturbed)
    return losses, (dx, inputs if primals[1].perturbed else None)


def _losses_backward(setup: Setup, saved: Any, cotangents: jax.Array) -> tuple[Any, ...]:
    dx, inputs = saved
    d_head = None
    largest = jnp.maximum(jnp.abs(cotangents).max(), jnp.finfo(jnp.float32).tiny)
    if inputs is not None:
        # Without the barrier XLA would keep the first sweep's logits for this one.
        (x, head, targets), weights = jax.lax.optimization_barrier((inputs, cotangents / largest))
        d_head = _sweep(setup, x, head, targets, weights, d_head=True).d_head
    dx = _unscaled(dx, cotangents[:, None], setup.x_dtype)
    return dx, _unscaled(d_head, largest, setup.head_dtype), None


_losses.defvjp(_losses_forward, _losses_backward, symbolic_zeros=True)
