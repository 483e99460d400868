"""The attention kernels as one differentiable function of any length."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_ops.attention import halves, tall, wide_backward
from pallas_ops.attention.backward import Operands, backward
from pallas_ops.attention.forward import QKV, forward
from pallas_ops.attention.mask import Mask, Segments
from pallas_ops.attention.schedule import BLOCK
from pallas_ops.attention.tuning import BY_HEAD_SIZE, Tuning
from pallas_ops.dispatch import repeatable

HEAD_SIZES = (*BY_HEAD_SIZE, halves.HEAD_SIZE)
ATTENDED = "attended"  # The forward kernel's results have this name under `jax.checkpoint`.

type Saved = tuple[QKV[jax.Array], Mask, jax.Array, jax.Array]


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    *,
    causal: bool,
    scale: float,
    window: int | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    if scale <= 0:  # The kernels scale a row's max, which only a positive scale leaves the max.
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)

    # Padding keys are hidden by the causal mask if there is one, or else by an id of their own.
    segments = None
    if segment_ids is not None:
        ids = _pad(segment_ids.astype(jnp.int32), segment_ids.max().astype(jnp.int32) + 1)
        segments = Segments(ids, ids)
    elif not causal and k.shape[1] % BLOCK:
        segments = Segments(
            _pad(jnp.zeros(q.shape[:2], jnp.int32)), _pad(jnp.zeros(k.shape[:2], jnp.int32), 1)
        )
    tuning = tuning or BY_HEAD_SIZE.get(q.shape[-1])  # `halves.py` has no choices.
    out = _attention(scale, tuning, QKV(_pad(q), _pad(k), _pad(v)), Mask(segments, causal, window))
    return out[:, : q.shape[1]]


def _pad(x: jax.Array, value: jax.Array | int = 0) -> jax.Array:
    widths = [(0, -size % BLOCK if axis == 1 else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    scale: float, tuning: Tuning | None, inputs: QKV[jax.Array], mask: Mask
) -> jax.Array:
    return _forward(scale, tuning, inputs, mask)[0]


def _forward(
    scale: float, tuning: Tuning | None, inputs: QKV[jax.Array], mask: Mask
) -> tuple[jax.Array, Saved]:
    if inputs.q.shape[-1] == halves.HEAD_SIZE:
        out, logsumexp = halves.forward(inputs, mask, scale=scale)
    elif tall.takes(inputs.q, mask):
        out, logsumexp = tall.forward(inputs, mask, scale=scale, tuning=tuning)
    else:
        out, logsumexp = forward(inputs, mask, scale=scale, tuning=tuning)
    out, logsumexp = (checkpoint_name(result, ATTENDED) for result in (out, logsumexp))
    return out, (inputs, mask, out, logsumexp)


def _backward(
    scale: float, tuning: Tuning | None, saved: Saved, d_out: jax.Array
) -> tuple[QKV[jax.Array], None]:
    (q, k, v), mask, out, logsumexp = saved
    delta = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)
    operands = Operands(q, d_out, logsumexp, delta, k, v)
    if q.shape[-1] == halves.HEAD_SIZE:
        return halves.backward(operands, mask, scale=scale), None
    if q.shape[-1] > 128:
        dk, dv = wide_backward.dk_and_dv(operands, mask, scale=scale)
        return QKV(wide_backward.dq(operands, mask, scale=scale), dk, dv), None
    gradients = backward(operands, mask, scale=scale, tuning=tuning, repeatable=repeatable.value)
    return QKV(*gradients), None


_attention.defvjp(_forward, _backward)
