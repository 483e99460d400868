"""Running a model's own elementwise function, or its gradient, inside a Mosaic GPU kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal


def _sigmoid(x: jax.Array) -> jax.Array:
    """A root is one instruction, where an exact division is a dozen and a branch."""
    root = jax.lax.rsqrt(1 + jnp.exp(-x))
    return root * root


# Mosaic has no rule for the sum of two gradients.
STAND_INS: dict[str, Callable[..., jax.Array]] = {"add_any": jnp.add, "logistic": _sigmoid}


def inlined(function: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
    """The leaves of `function(*arrays)`, with those primitives replaced."""
    with jax.disable_jit():  # So that no primitive hides in a call.
        traced = jax.make_jaxpr(function)(*arrays)
    return _evaluate(traced, *arrays)


def _evaluate(traced: ClosedJaxpr, *arrays: jax.Array) -> list[jax.Array]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arrays], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for step in jaxpr.eqns:
        [result], inputs = step.outvars, map(read, step.invars)
        if step.primitive.name == "custom_jvp_call":  # such as ReLU
            [values[result]] = _evaluate(step.params["call_jaxpr"], *inputs)
        elif stand_in := STAND_INS.get(step.primitive.name):
            values[result] = stand_in(*inputs)
        else:
            values[result] = step.primitive.bind(*inputs, **step.params)
    return [read(result) for result in jaxpr.outvars]
