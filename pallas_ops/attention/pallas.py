"""The two attention kernels as one differentiable function of any length."""

import functools

import jax
import jax.numpy as jnp

from pallas_ops.attention.backward import Streamed, backward
from pallas_ops.attention.forward import forward
from pallas_ops.attention.schedule import BLOCK, Segments
from pallas_ops.attention.tuning import BY_HEAD_SIZE, Tuning
from pallas_ops.dispatch import repeatable

type Saved = tuple[jax.Array, jax.Array, jax.Array, Segments | None, jax.Array, jax.Array]


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    *,
    causal: bool,
    scale: float,
    tuning: Tuning | None = None,
) -> jax.Array:
    if (
        scale <= 0
    ):  # The kernels scale a row's maximum, which only a positive scale leaves the maximum.
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)

    # Padding keys are hidden by the causal mask if there is one, and otherwise by an id of their own.
    segments = None
    if segment_ids is not None:
        ids = _pad(segment_ids.astype(jnp.int32), segment_ids.max().astype(jnp.int32) + 1)
        segments = Segments(ids, ids)
    elif not causal and k.shape[1] % BLOCK:
        segments = Segments(
            _pad(jnp.zeros(q.shape[:2], jnp.int32)), _pad(jnp.zeros(k.shape[:2], jnp.int32), 1)
        )
    tuning = tuning or BY_HEAD_SIZE[q.shape[-1]]
    return _attention(causal, scale, tuning, _pad(q), _pad(k), _pad(v), segments)[:, : q.shape[1]]


def _pad(x: jax.Array, value: jax.Array | int = 0) -> jax.Array:
    widths = [(0, -size % BLOCK if axis == 1 else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attention(
    causal: bool,
    scale: float,
    tuning: Tuning,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: Segments | None,
) -> jax.Array:
    return forward(q, k, v, segments, causal=causal, scale=scale, tuning=tuning)[0]


def _forward(
    causal: bool,
    scale: float,
    tuning: Tuning,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: Segments | None,
) -> tuple[jax.Array, Saved]:
    out, log_totals = forward(q, k, v, segments, causal=causal, scale=scale, tuning=tuning)
    return out, (q, k, v, segments, out, log_totals)


def _backward(
    causal: bool, scale: float, tuning: Tuning, saved: Saved, d_out: jax.Array
) -> tuple[jax.Array | None, ...]:
    q, k, v, segments, out, log_totals = saved
    deltas = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)
    streamed, in_order = Streamed(q, d_out, log_totals, deltas), repeatable.value
    dq, dk, dv = backward(
        streamed, k, v, segments, causal=causal, scale=scale, tuning=tuning, repeatable=in_order
    )
    return dq, dk, dv, None


_attention.defvjp(_forward, _backward)
