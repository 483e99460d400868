"""Finding where a step went non-finite."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from pallas_ops.dispatch import quiet
from scops.data import Batch
from scops.training.objective import Variables
from scops.training.step import Step

LAYER_METHODS = ("__call__", "lookup", "finish")  # those that give activations


def first_non_finite(step: Step, weights: Variables, frozen: Variables, batch: Batch) -> str:
    """In words: the first output of the forward pass, or else gradient of the backward pass."""
    layers: list[str] = []  # in the order in which they finish

    def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        method, path = context.method_name, context.module.path
        if method == "loss" or (path and method in LAYER_METHODS):
            # Only what is sown can leave an nn.remat.
            context.module.sow("finite", str(len(layers)), _is_finite(output))
            layers.append("/".join(path) or "the loss")
        return output

    def count_faults(index: jax.Array, variables: Variables, rows: Batch) -> dict[int, jax.Array]:
        micro_batch = jax.tree.map(itemgetter(index), step.micro_batches(rows))
        with nn.intercept_methods(watch):
            _, sown = step.model.apply(variables, *micro_batch, method="loss", mutable="finite")
        return {int(path[-1]): jnp.int32(~flag) for path, (flag,) in flatten_dict(sown).items()}

    @jax.jit
    def forward(index: jax.Array, variables: Variables, batch: Batch) -> dict[int, jax.Array]:
        return step.over_devices(partial(count_faults, index), variables, batch)

    @jax.jit
    def backward(weights: Variables, frozen: Variables, batch: Batch) -> Variables:
        (grads,) = step.gradients(weights, frozen, batch)[1].values()
        return jax.tree.map(lambda grad: jnp.isfinite(jnp.square(grad).sum()), grads)

    with quiet():
        for index in range(step.accumulation):
            faults = jax.device_get(forward(index, weights | frozen, batch))
            if faulty := [layer for layer, count in faults.items() if count]:
                return f"the output of {layers[min(faulty)]}"
        flags = flatten_dict(jax.device_get(backward(weights, frozen, batch)))
    broken = {"/".join(path[:-1]) for path, is_finite in flags.items() if not is_finite}
    return next(
        (f"the gradient of {name}" for name in [*layers[::-1], *broken] if name in broken),
        "the gradient's norm",
    )


def _is_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
