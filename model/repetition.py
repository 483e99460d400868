"""Tracing a layer once, however deep the model is. XLA inlines the calls, so only the wait for the program changes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import _global_interceptor_stack as interceptors


def traced_once(layers: Sequence[nn.Module], x: jax.Array) -> Sequence[Callable[..., Any]]:
    """The layers, as calls to one jitted function. Those with the same fields and types of weights share a trace.

    Each still runs for itself if Flax is collecting, intercepting or handing out keys, or if the input `x` has values.
    """
    scope = layers[0].scope
    if not scope or scope.mutable or scope.rngs or interceptors or not isinstance(x, jax.core.Tracer):
        return layers

    @functools.partial(jax.jit, static_argnums=0)  # Made anew for each pass, so that no trace outlives an edit.
    def shared(unbound: nn.Module, *arguments: Any) -> Any:
        return unbound.apply(*arguments)

    def call(layer: nn.Module) -> Callable[..., Any]:
        unbound = layer.clone(parent=None, name=None)
        return jax.named_call(lambda *arguments: shared(unbound, layer.variables, *arguments), name=layer.name)

    return [call(layer) for layer in layers]
