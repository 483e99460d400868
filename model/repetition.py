"""Tracing a layer once, however deep the model is. XLA inlines the calls, so only the wait for the program changes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import _global_interceptor_stack as interceptors

from model.sharding import paced


def traced_once(layers: Sequence[nn.Module], x: jax.Array) -> Sequence[Callable[..., Any]]:
    """The layers, as calls to one jitted function. Those with the same fields and types of weights share a trace.

    Each still runs for itself if Flax is collecting, intercepting or handing out keys, or if the input `x` has values.
    """
    scope = layers[0].scope
    if (
        not scope
        or scope.mutable
        or scope.rngs
        or interceptors
        or not isinstance(x, jax.core.Tracer)
    ):
        return layers

    @functools.partial(
        jax.jit, static_argnums=0
    )  # Made anew for each pass, so that no trace outlives an edit.
    def shared(unbound: nn.Module, *arguments: Any) -> Any:
        return unbound.apply(*arguments)

    variables = [layer.variables for layer in layers] + [{}]

    def call(index: int, x: jax.Array, *arguments: Any) -> Any:
        variables[index + 1], x = paced(variables[index + 1], x)
        with jax.named_scope(str(layers[index].name)):
            return shared(
                layers[index].clone(parent=None, name=None), variables[index], x, *arguments
            )

    return [functools.partial(call, index) for index in range(len(layers))]
