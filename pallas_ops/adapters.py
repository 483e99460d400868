"""Products with matrices that have low-rank adapters.

Apart, an adapter costs far more than its arithmetic: launches for one vector, and passes over the
product for many. So where it can, it shares its matrix's kernel.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_ops import fused, weights
from pallas_ops.formulas import aside, elementwise, pending
from pallas_ops.fused import Adapted
from pallas_ops.precision import dense_matmul
from pallas_ops.quantized import quantized_matmuls, takes_riders

MOST_SPELLED_RANKS = 32  # Up to here one token's sum over the ranks is written out.


def matmuls(
    x: jax.Array,
    matrices: Sequence[Adapted],
    *,
    implementation: str = "auto",
    dtype: DTypeLike | None = None,
    in_fp8: bool = False,
) -> list[jax.Array]:
    """`weights.matmuls`, with each adapter's part added."""
    options: dict[str, Any] = {"implementation": implementation, "dtype": dtype}
    is_adapted, bases = any(matrix.rank for matrix in matrices), [m.weight for m in matrices]
    if is_adapted and not in_fp8 and takes_riders(x, bases, implementation):
        return _riding(x, matrices, **options)
    can_fuse = not (in_fp8 or dtype)
    is_fused = [can_fuse and fused.takes(x, matrix, implementation) for matrix in matrices]
    fusing = [*itertools.compress(matrices, is_fused)]
    rest = [matrix for matrix, is_taken in zip(matrices, is_fused, strict=True) if not is_taken]
    products = iter(fused.matmuls(x, fusing) if fusing else [])
    others = iter(_apart(x, rest, in_fp8=in_fp8, **options) if rest else [])
    return [next(products if is_taken else others) for is_taken in is_fused]


def add_widened(y: jax.Array, narrow: jax.Array, b: jax.Array) -> jax.Array:
    """`y + narrow @ b.T`. One vector's sum is left to the prologue of whatever reads it."""
    return elementwise(jnp.add)(y, aside(_widened(narrow, b)))


def _apart(x: jax.Array, matrices: Sequence[Adapted], **options: Any) -> list[jax.Array]:
    products = weights.matmuls(x, [matrix.weight for matrix in matrices], **options)
    return [
        add_widened(y, dense_matmul(x, matrix.a), matrix.scaled_b) if matrix.rank else y
        for matrix, x, y in zip(matrices, weights.fan_out(x, len(matrices)), products, strict=True)
    ]


def _riding(x: jax.Array, matrices: Sequence[Adapted], **options: Any) -> list[jax.Array]:
    packed, riders = [m.weight for m in matrices], [m.a for m in matrices if m.rank]
    results = quantized_matmuls(x, packed, riders=riders, **options)
    products, narrows = results[: len(packed)], iter(results[len(packed) :])
    return [
        pending(y + _widened(next(narrows), matrix.scaled_b)) if matrix.rank else y
        for matrix, y in zip(matrices, products, strict=True)
    ]


def _widened(narrow: jax.Array, b: jax.Array) -> jax.Array:
    """`narrow @ b.T`. For one token, in a form that XLA folds into the next kernel."""
    if narrow.size > b.shape[1]:
        return dense_matmul(narrow, b)
    terms = narrow[..., None, :].astype(jnp.float32) * b
    if narrow.size > MOST_SPELLED_RANKS:
        return terms.sum(axis=-1).astype(narrow.dtype)
    # One kernel takes two such sums and their SwiGLU, but not two reductions.
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=-1)).astype(narrow.dtype)
