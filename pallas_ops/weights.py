"""One interface over dense and packed matrices. Both are [outputs, inputs]."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_ops import fp8
from pallas_ops.precision import dense_matmul
from pallas_ops.quantized import QuantizedWeight, is_packed, quantized_matmuls

type Weight = jax.Array | QuantizedWeight


def matmuls(
    x: jax.Array,
    weights: Sequence[Weight],
    *,
    implementation: str = "auto",
    dtype: DTypeLike | None = None,
    in_fp8: bool = False,
) -> list[jax.Array]:
    """`x @ weight.T` for each weight. For a few rows, the packed ones share a kernel.

    `in_fp8` applies to the wide ones, dense or packed.
    """
    products: dict[int, jax.Array] = {}
    options: dict[str, Any] = {"implementation": implementation, "dtype": dtype}

    def together(takes: Callable[[Weight], bool], multiply: Callable[..., list[jax.Array]]) -> None:
        own = {i: weight for i, weight in enumerate(weights) if i not in products and takes(weight)}
        if own:
            products.update(zip(own, multiply(x, list(own.values()), **options), strict=True))

    if in_fp8:
        together(fp8.is_wide, fp8.matmuls)
    together(is_packed, quantized_matmuls)
    for i, (weight, copy) in enumerate(zip(weights, fan_out(x, len(weights)), strict=True)):
        if i not in products:
            products[i] = dense_matmul(copy, dense(weight, x.dtype), dtype)
    return [products[i] for i in range(len(weights))]


def fan_out(x: jax.Array, count: int) -> list[jax.Array]:
    """`x` for each of `count` products.

    The copies compile to nothing. They nest the sum for x's gradient, so that XLA folds each add
    into a matmul.
    """
    return list(itertools.accumulate(range(count - 1), lambda x, _: x.copy(), initial=x))


def take(weight: Weight, rows: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`dense(weight, dtype)[rows]`, reading only those rows."""
    if isinstance(weight, QuantizedWeight):
        return weight.take(rows, dtype)
    return weight[rows].astype(dtype)


def dense(weight: Weight, dtype: DTypeLike = jnp.float32) -> jax.Array:
    if isinstance(weight, QuantizedWeight):
        return weight.dequantize(dtype)
    return weight.astype(dtype)


def packed_weights(tree: Any) -> list[QuantizedWeight]:
    return [leaf for leaf in jax.tree.leaves(tree, is_packed) if is_packed(leaf)]


def map_packed[Tree](function: Callable[[QuantizedWeight], Any], tree: Tree) -> Tree:
    """The tree with `function` applied to each packed weight, and the rest as it is."""
    return jax.tree.map(
        lambda leaf: function(leaf) if is_packed(leaf) else leaf, tree, is_leaf=is_packed
    )
