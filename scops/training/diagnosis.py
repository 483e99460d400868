"""Finding where a step went non-finite."""

import dataclasses
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.extend.core import get_opaque_trace_state

from pallas_ops.dispatch import quiet
from scops.training.objective import Rows, Variables
from scops.training.step import Step

LAYER_METHODS = ("__call__", "lookup", "finish")  # those that give activations


def first_non_finite(step: Step, weights: Variables, frozen: Variables, batch: Rows) -> str:
    """In words: the first output of the forward pass, or else gradient of the backward pass."""
    layers: list[str] = []  # in the order in which they finish
    # Under activation checkpointing, no layer's output could be looked at from outside.
    plain = dataclasses.replace(step, model=step.model.clone(remat="none"))

    def count_faults(index: jax.Array, variables: Variables, rows: Rows) -> list[jax.Array]:
        faults = []
        trace = get_opaque_trace_state()

        def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            output = call(*args, **kwargs)
            if context.module.path and context.method_name in LAYER_METHODS:
                layers.append("/".join(context.module.path))
                # No value can leave a layer's own remat. Its parent answers for what is inside.
                is_visible = get_opaque_trace_state() == trace
                faults.append(jnp.int32(is_visible and ~_is_finite(output)))
            return output

        micro_batch = jax.tree.map(itemgetter(index), step.micro_batches(rows))
        with nn.intercept_methods(watch):
            loss = plain.sums(variables, micro_batch)["loss"]
        layers.append("the loss")
        return [*faults, jnp.int32(~_is_finite(loss))]

    @jax.jit
    def forward(index: jax.Array, variables: Variables, batch: Rows) -> list[jax.Array]:
        return step.over_devices(partial(count_faults, index), variables, batch)

    @jax.jit
    def backward(weights: Variables, frozen: Variables, batch: Rows) -> Variables:
        (grads,) = step.gradients(weights, frozen, batch)[1].values()
        return jax.tree.map(lambda grad: jnp.isfinite(jnp.square(grad).sum()), grads)

    with quiet():
        for index in range(step.accumulation):
            faults = jax.device_get(forward(index, weights | frozen, batch))
            if faulty := [layer for layer, count in zip(layers, faults, strict=True) if count]:
                return f"the output of {faulty[0]}"
        flags = flatten_dict(jax.device_get(backward(weights, frozen, batch)))
    broken = {"/".join(path[:-1]) for path, is_finite in flags.items() if not is_finite}
    turns = {name: turn for turn, name in enumerate(layers)}

    def turn_of(name: str) -> int:
        """Routed experts call none of their projections, which then have their parent's turn."""
        return turns.get(name, turns.get(name.rpartition("/")[0], -1))

    last = max(sorted(broken), key=turn_of, default=None)
    return f"the gradient of {last}" if last else "the gradient's norm"


def _is_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
