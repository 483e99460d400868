"""Running a stack of layers: traced once for each kind, and paced when they are in shards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from model.experts import ROUTING
from model.offloading import CannotOffloadError, offloaded
from model.sharding import is_sharded, paced
from model.watching import is_watched
from pallas_ops.fp8.crossing import jit_in_fp8


def layer_calls(
    layers: Sequence[nn.Module], x: jax.Array, *, offloads: bool = False, in_fp8: bool = False
) -> Sequence[Callable[..., Any]]:
    """The layers as functions, to be called in order.

    Those with the same fields and types of weights share a trace. XLA inlines the calls, so only
    the wait for the program changes. Each runs for itself if Flax is collecting, intercepting or
    handing out keys, or if the input `x` has values. Only shared traces can be offloaded.
    """
    scope = layers[0].scope
    assert scope
    is_routing = scope.mutable == ROUTING  # That alone is handed on from a shared trace.
    is_apart = (scope.mutable and not is_routing) or scope.rngs or is_watched(layers[0])
    is_shared = (offloads or isinstance(x, jax.core.Tracer)) and not is_apart
    if offloads and is_apart:
        raise CannotOffloadError("remat=offload takes no mutable collections, keys or interceptors")
    variables = [layer.variables for layer in layers] + [{}]
    if not is_shared and not is_sharded(variables):
        return layers

    jit: Callable[..., Any] = jit_in_fp8 if in_fp8 else jax.jit

    # Made anew for each pass, so that no trace outlives an edit.
    @functools.partial(jit, static_argnums=2)
    def shared(x: jax.Array, others: tuple[Any, ...], unbound: nn.Module) -> Any:
        own, *arguments = others
        output, sown = unbound.apply(own, x, *arguments, mutable=ROUTING if is_routing else [])
        return *output, sown

    baton = jnp.zeros_like(x) if offloads else x

    def call(index: int, x: jax.Array, *arguments: Any) -> Any:
        nonlocal baton
        layer, own = layers[index], variables[index]
        variables[index + 1], x = paced(variables[index + 1], x)
        if not is_shared:
            with_paced = nn.map_variables(_call, "params", lambda _: {"params": own["params"]})
            return with_paced(layer, x, *arguments)

        def run(x: jax.Array, others: tuple[Any, ...]) -> Any:
            return shared(x, others, layer.clone(parent=None, name=None))

        with jax.named_scope(str(layer.name)):
            others = own, *arguments
            if offloads:
                (*output, sown), baton = offloaded(run, layer is layers[-1], x, others, baton)
            else:
                *output, sown = run(x, others)
        for name, value in sown.get(ROUTING, {}).items():
            layer.put_variable(ROUTING, name, value)
        return tuple(output)

    return [functools.partial(call, index) for index in range(len(layers))]


def _call(layer: Any, *arguments: Any) -> Any:
    return layer(*arguments)
