"""Activation checkpointing that keeps what it saves in the host's memory.

Each copy runs beside a neighbouring layer's work. `jax.checkpoint` has a policy for this, but it
sets no deadlines, and XLA then puts every copy off until the backward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.lax import optimization_barrier

from pallas_ops.attention.pallas import ATTENDED

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
MIXED = "mixed"  # A mixer's output has this name under `jax.checkpoint`.
KEEPING = jax.checkpoint_policies.save_only_these_names(MIXED, ATTENDED)  # one, for shared traces
MOST_KEEPING_TOKENS = 16_384  # Past this only a layer's inputs are saved, to spare the host.
# XLA lets two copies be under way at once, and would wait for those before it starts a third.
MANY_COPIES = {"xla_gpu_experimental_parallel_async_compute_limit": 8}

type Layer = Callable[[jax.Array, Any], Any]


class CannotOffloadError(ValueError):
    """The layers are called in a way that offloading cannot follow."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def offloaded(
    layer: Layer, is_last: bool, x: jax.Array, others: Any, baton: jax.Array
) -> tuple[Any, jax.Array]:
    """`layer(x, others)`, which the backward pass computes again, and the baton for the next layer.

    The first baton is a constant shaped like x. In place of its gradient a layer hands back an
    array as it starts, and only then does the layer before fetch. XLA would prune an unread scalar.
    The last layer's turn comes at once, so what it saves stays on the device.
    """
    return layer(x, others), baton


def _forward(layer: Layer, is_last: bool, x: jax.Array, others: Any, baton: jax.Array) -> Any:
    policy = KEEPING if x.size // x.shape[-1] <= MOST_KEEPING_TOKENS else None
    output, pull_back = jax.vjp(jax.checkpoint(layer, policy=policy), x, others)
    staying = set(map(id, jax.tree.leaves(pull_back if is_last else others)))
    pull_back = jax.tree.map(
        lambda saved: saved if id(saved) in staying else jax.device_put(saved, HOST),
        pull_back,
    )
    output, pull_back = optimization_barrier((output, pull_back))
    return (output, baton), pull_back


def _backward(layer: Layer, is_last: bool, pull_back: Any, cotangents: Any) -> tuple[Any, ...]:
    """The barriers keep the layers' turns apart, so that only one holds activations at a time."""
    cotangent, baton = cotangents
    pull_back, _ = optimization_barrier((pull_back, baton))
    pull_back, cotangent = optimization_barrier((jax.tree.map(_on_device, pull_back), cotangent))
    started = jax.tree.leaves(cotangent)[0].astype(baton.dtype)
    return *optimization_barrier(pull_back(cotangent)), started


def _on_device(saved: jax.Array) -> jax.Array:
    is_away = jax.typeof(saved).memory_space == HOST
    return jax.device_put(saved, DEVICE) if is_away else saved


offloaded.defvjp(_forward, _backward)
