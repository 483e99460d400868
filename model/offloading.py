"""Activation checkpointing that keeps a layer's input in the host's memory.

Each copy runs beside a neighbouring layer's work. `jax.checkpoint` has a policy for this, but it
sets no deadlines, and XLA then puts every copy off until the backward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.lax import optimization_barrier

type Layer = Callable[[jax.Array, Any], Any]


class CannotOffloadError(ValueError):
    """The layers are called in a way that offloading cannot follow."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def offloaded(layer: Layer, x: jax.Array, others: Any, baton: jax.Array) -> tuple[Any, jax.Array]:
    """`layer(x, others)`, which the backward pass computes again, and the baton for the next layer.

    The first baton is a constant shaped like x. In place of its gradient a layer hands back its own
    input as it starts, and only then does the layer before fetch. XLA would prune an unread scalar.
    """
    return layer(x, others), baton


def _forward(layer: Layer, x: jax.Array, others: Any, baton: jax.Array) -> tuple[Any, Any]:
    on_host = jax.device_put(x, jax.memory.Space.Host)
    output, on_host = optimization_barrier((layer(x, others), on_host))
    return (output, baton), (on_host, others)


def _backward(layer: Layer, saved: tuple[jax.Array, Any], cotangents: Any) -> tuple[Any, ...]:
    """The barriers keep the layers' turns apart, so that only one holds activations at a time."""
    (on_host, others), (cotangent, baton) = saved, cotangents
    on_host, _ = optimization_barrier((on_host, baton))
    x = jax.device_put(on_host, jax.memory.Space.Device)
    x, others, cotangent = optimization_barrier((x, others, cotangent))
    _, pull_back = jax.vjp(layer, x, others)
    return *optimization_barrier(pull_back(cotangent)), x.astype(baton.dtype)


offloaded.defvjp(_forward, _backward)
