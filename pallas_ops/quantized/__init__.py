"""Matrix products with GGML-quantized weights."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_ops.dispatch import choose, device_obstacle, dtype_obstacle, triton_obstacle
from pallas_ops.formulas import Interleaved, formula_of
from pallas_ops.precision import as_matrix, dense_matmul, floats
from pallas_ops.quantized import expansion, matmul, portable_matmul
from pallas_ops.quantized.matvec import matvec, takes_formula
from pallas_ops.quantized.products import Vector
from pallas_ops.quantized.ptx import MAX_VECTORS
from pallas_ops.quantized.riders import can_ride
from pallas_ops.quantized.weight import QuantizedWeight, is_packed

__all__ = ["QuantizedWeight", "is_packed", "quantized_matmul", "quantized_matmuls"]

# Beyond so many rows of x, an implementation is slower than expanding the weights for cuBLAS.
# Triton's reads them again for every 8 rows.
MOST_ROWS = {"pallas": 512, "portable": 256, "triton": 4 * MAX_VECTORS, "xla": 0}
# Matrices of these types share a launch, since llama.cpp's own mixes combine them in few ways. A
# file that chooses each tensor's type combines the others in dozens, each a kernel to compile.
SHARING_KINDS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")

type Weights = tuple[QuantizedWeight, ...]
type Riders = tuple[jax.Array, ...]
type StandIn = Vector | Interleaved | None  # for x


def quantized_matmul(
    x: jax.Array, weight: QuantizedWeight, *, implementation: str = "auto"
) -> jax.Array:
    """`x @ weight.T` for x [..., columns], in the dtype of x, summed in float32.

    It has a gradient for x, and keeps only the packed weight for it.
    `implementation` is auto, pallas, portable, triton or xla.
    """
    return quantized_matmuls(x, [weight], implementation=implementation)[0]


def quantized_matmuls(
    x: jax.Array,
    weights: Sequence[QuantizedWeight],
    *,
    implementation: str = "auto",
    dtype: DTypeLike | None = None,
    riders: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """`quantized_matmul` with each weight, of any types. For a few rows, they share kernels.

    `dtype` is that of the products, if not that of x. Those of the `riders`, which are thin
    dense matrices, come last; see `takes_riders`.
    """
    if not all(map(is_packed, weights)):
        raise TypeError("a weight must be a QuantizedWeight; for a dense one, use x @ weight.T")
    if any(x.shape[-1:] != weight.shape[1:] for weight in weights):
        raise ValueError(
            f"x {x.shape} must end in the columns of the weights {[w.shape for w in weights]}"
        )
    if riders and not takes_riders(x, weights, implementation):
        raise ValueError(f"riders need one vector and a Mosaic matvec, and x is {x.shape}")
    chosen = _implementation(x, implementation)
    x = floats(x)
    setup = Setup(chosen, x.dtype, jnp.dtype(dtype or x.dtype))
    operands = as_matrix(x), tuple(weights), formula_of(x)
    products = _ridden(setup, *operands, tuple(riders)) if riders else _matmuls(setup, *operands)
    return [product.reshape(*x.shape[:-1], product.shape[1]) for product in products]


def takes_riders(x: jax.Array, weights: Sequence[object], implementation: str) -> bool:
    """Whether thin dense matrices can share the launch of these weights' products."""
    is_fit = x.size == x.shape[-1] and can_ride(x.size) and all(map(is_packed, weights))
    return is_fit and _implementation(x, implementation) in ("pallas", "portable")


def _implementation(x: jax.Array, implementation: str) -> str:
    obstacle = dtype_obstacle(x.dtype)
    is_tried = (
        implementation == "auto" and device_obstacle("pallas") and not device_obstacle("portable")
    )
    obstacles = {
        "pallas": obstacle,
        "portable": obstacle or (_portable_obstacle() if is_tried else None),
        "triton": obstacle or triton_obstacle(),
    }
    return choose("quantized matmul", implementation, obstacles)


def expand(weight: QuantizedWeight, before: jax.Array, chosen: str) -> jax.Array:
    """The dense weight, made just before it meets `before`, in an op of that implementation.

    Without the barriers XLA would expand every weight early, or once for both passes, and hold all.
    """
    weight, before = jax.lax.optimization_barrier((weight, before))
    if chosen == "pallas" and expansion.takes(weight):
        return expansion.expand(weight, before.dtype)
    return jax.lax.optimization_barrier(weight.dequantize(before.dtype))


class Setup(NamedTuple):
    """What both passes know while they are traced."""

    implementation: str
    x_dtype: DTypeLike
    dtype: DTypeLike


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(setup: Setup, x: jax.Array, weights: Weights, formula: StandIn) -> list[jax.Array]:
    if not 0 < len(x) <= MOST_ROWS[setup.implementation]:
        dense = (expand(weight, x, setup.implementation) for weight in weights)
        return [dense_matmul(x, weight, setup.dtype) for weight in dense]
    if setup.implementation == "triton":
        return _in_triton(x, weights, setup.dtype)
    dtype, is_portable = setup.dtype, setup.implementation == "portable"
    if len(x) <= MAX_VECTORS:
        return _matvecs(setup, x, weights, formula)
    if is_portable:
        return [portable_matmul.matmul(x, weight, dtype) for weight in weights]
    return _by_launch(lambda some: matmul.matmul(x, some, dtype), weights)


def _matvecs(
    setup: Setup, x: jax.Array, weights: Weights, formula: StandIn, riders: Riders = ()
) -> list[jax.Array]:
    formula = formula if formula and takes_formula(formula, weights) else None
    is_portable = setup.implementation == "portable"
    rides: list[jax.Array] = []

    def multiply(some: Weights) -> list[jax.Array]:
        waiting = riders[len(rides) :]  # The first launch takes them all.
        results = matvec(x, some, setup.dtype, is_portable, formula, waiting)
        rides.extend(results[len(some) :])
        return results[: len(some)]

    return _by_launch(multiply, weights) + rides


@functools.cache
def _portable_obstacle() -> str | None:
    """Mosaic GPU is young on other cards than Hopper, so a small kernel is built first."""
    data = jax.ShapeDtypeStruct((16 * 144,), jnp.uint8)
    weight = jax.eval_shape(lambda data: QuantizedWeight.from_ggml(data, "Q4_K", (16, 256)), data)
    x = jax.ShapeDtypeStruct((1, 256), jnp.bfloat16)
    try:
        matvec.lower(x, (weight,), x.dtype, True).compile()
    except Exception as error:  # Any of the compiler's many parts may be the one to object.
        return f"cannot be built for this card: {error!r:.200}"
    return None


def _by_launch(multiply: Callable[[Weights], list[jax.Array]], weights: Weights) -> list[jax.Array]:
    launches = collections.defaultdict(list)
    for index, weight in enumerate(weights):
        launches["shared" if weight.kind in SHARING_KINDS else weight.kind].append(index)
    products: dict[int, jax.Array] = {}
    for indices in launches.values():
        launched = multiply(tuple(weights[index] for index in indices))
        products.update(zip(indices, launched, strict=True))
    return [products[index] for index in range(len(weights))]


def _in_triton(x: jax.Array, weights: Weights, dtype: DTypeLike) -> list[jax.Array]:
    from pallas_ops.quantized import triton_matvec  # Triton is optional, and slow to import.

    starts = range(0, len(x), MAX_VECTORS)
    parts = [
        triton_matvec.matvec(x[start : start + MAX_VECTORS], weights, dtype) for start in starts
    ]
    return [jnp.concatenate(products) for products in zip(*parts, strict=True)]


def _forward(
    setup: Setup, x: jax.Array, weights: Weights, formula: StandIn
) -> tuple[list[jax.Array], Weights]:
    return _matmuls(setup, x, weights, formula), weights


def _backward(
    setup: Setup, weights: Weights, cotangents: list[jax.Array]
) -> tuple[jax.Array, None, None]:
    cotangents = [dy.astype(setup.x_dtype) for dy in cotangents]
    parts = (
        dense_matmul(dy, expand(weight, dy, setup.implementation).T)
        for dy, weight in zip(cotangents, weights, strict=True)
    )
    # In this order XLA folds each add into a matmul.
    return functools.reduce(lambda total, part: part + total, parts), None, None


def _forward_apart(
    setup: Setup, x: jax.Array, weights: Weights, formula: StandIn, riders: Riders
) -> tuple[list[jax.Array], Callable[..., Any]]:
    """Under a gradient nothing rides."""

    def apart(x: jax.Array, riders: Riders) -> list[jax.Array]:
        rides = [dense_matmul(x, rider, setup.dtype) for rider in riders]
        return _matmuls(setup, x, weights, formula) + rides

    return jax.vjp(apart, x, riders)


def _backward_apart(
    _: Setup, pullback: Callable[..., Any], cotangents: list[jax.Array]
) -> tuple[jax.Array, None, None, Riders]:
    dx, d_riders = pullback(cotangents)
    return dx, None, None, d_riders


_matmuls.defvjp(_forward, _backward)
_ridden = jax.custom_vjp(_matvecs, nondiff_argnums=(0,))
_ridden.defvjp(_forward_apart, _backward_apart)
