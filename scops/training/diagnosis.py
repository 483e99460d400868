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
from scops.training.step import Step, Variables


def first_non_finite(step: Step, weights: Variables, frozen: Variables, batch: Batch) -> str:
    """In words: the first layer's output in the forward pass, or else the first gradient in the backward pass."""
    layers: list[str] = []  # in the order in which they finish

    def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, method, path = call(*args, **kwargs), context.method_name, context.module.path
        if jax.tree.leaves(output) and (
            method == "loss" or (path and (method == "__call__" or method[0] != "_"))
        ):
            context.module.sow(
                "finite", str(len(layers)), _is_finite(output)
            )  # Sown, it can leave an nn.remat.
            layers.append("/".join(path) or "the loss")
        return output

    def count_faults(index: jax.Array, variables: Variables, rows: Batch) -> dict[int, jax.Array]:
        part = jax.tree.map(itemgetter(index), step.parts(rows))
        with nn.intercept_methods(watch):
            _, sown = step.model.apply(variables, *part, method="loss", mutable="finite")
        return {int(path[-1]): jnp.int32(~flag) for path, (flag,) in flatten_dict(sown).items()}

    @jax.jit
    def forward(index: jax.Array, variables: Variables, batch: Batch) -> dict[int, jax.Array]:
        return step.over_devices(partial(count_faults, index), variables, batch)

    @jax.jit
    def backward(weights: Variables, frozen: Variables, batch: Batch) -> Variables:
        (grads,) = step.gradients(weights, frozen, batch)[1].values()
        return jax.tree.map(lambda grad: jnp.isfinite(jnp.square(grad).sum()), grads)

    with quiet():
        for part in range(step.accumulation):
            for index, faults in sorted(
                jax.device_get(forward(part, weights | frozen, batch)).items()
            ):
                if faults:
                    return f"the output of {layers[index]}"
        flags = flatten_dict(jax.device_get(backward(weights, frozen, batch)))
    broken = {"/".join(path[:-1]) for path, is_finite in flags.items() if not is_finite}
    return next(
        (f"the gradient of {name}" for name in [*layers[::-1], *broken] if name in broken),
        "the gradient's norm",
    )


def _is_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
