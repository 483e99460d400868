"""Matmuls of many rows that do the work around them too: an adapter's part, and an MLP's gate.

Apart, each of those writes an array as large as the product, and reads it back. Here an adapter is
one more term of the sum, and the gate and its gradient are epilogues. The gradient of an input that
several matrices share is one sum too. A product with nothing around it is left to cuBLAS.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.fused.pallas import Epilogue, multiply
from pallas_ops.fused.worker import DEPTH, Term
from pallas_ops.precision import as_matrix, dense_matmul
from pallas_ops.quantized import expand, is_packed

LEAST_ROWS = 1024
UNIT = 256  # The rows, and each side of a matrix, must be a multiple of this.

type Gating = Callable[[jax.Array, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """The matrix `weight + scale * b @ a`, whose weight is dense or packed."""

    weight: Any
    a: Any  # [rank, inputs]
    b: Any  # [outputs, rank]
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    @classmethod
    def bare(cls, weight: Any) -> "Adapted":
        """With an adapter of rank 0. As NumPy's, its arrays would crash XLA in a `shard_map`."""
        outputs, inputs = weight.shape
        return cls(weight, jnp.zeros((0, inputs)), jnp.zeros((outputs, 0)))

    @property
    def rank(self) -> int:
        return len(self.a)

    @property
    def scaled_b(self) -> jax.Array:
        return jnp.multiply(self.b, self.scale)

    def dense_for(self, x: jax.Array) -> jax.Array:
        weight = self.weight
        return expand(weight, x, "pallas") if is_packed(weight) else jnp.asarray(weight, x.dtype)


def takes(x: jax.Array, matrix: Adapted, implementation: str) -> bool:
    """Whether the kernel is for a product of so many rows with this matrix."""
    rows = x.size // x.shape[-1]
    is_even = not any(size % UNIT for size in (rows, *matrix.weight.shape))
    if rows < LEAST_ROWS or not is_even or implementation not in ("auto", "pallas"):
        return False
    return choose("fused matmul", implementation, {"pallas": dtype_obstacle(x.dtype)}) == "pallas"


def matmuls(x: jax.Array, matrices: Sequence[Adapted]) -> list[jax.Array]:
    """x [..., inputs] times the transpose of each matrix."""
    products = _matmuls(as_matrix(x), list(matrices))
    return [product.reshape(*x.shape[:-1], -1) for product in products]


def gated_mlp(gating: Gating, x: jax.Array, gate: Adapted, up: Adapted, down: Adapted) -> jax.Array:
    """`down(gating(gate(x), up(x)))`, for an elementwise `gating`."""
    y = _mlp(_epilogues(gating), as_matrix(x), [gate, up], down)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _matmuls(x: jax.Array, matrices: list[Adapted]) -> list[jax.Array]:
    terms = _terms(x, matrices)
    return [
        multiply([Term(left, [rights[nth]]) for left, rights in terms])[0]
        if matrix.rank
        else dense_matmul(x, terms[0].rights[nth])
        for nth, matrix in enumerate(matrices)
    ]


def _matmuls_backward(saved: Any, dys: Sequence[jax.Array]) -> tuple[jax.Array, list[Adapted]]:
    x, matrices = saved
    terms = _transposed_terms(dys, matrices)
    [(dy, [weight]), *more] = terms
    dx = multiply(terms, transposed=True)[0] if more else dense_matmul(dy, weight.T)
    return dx, _gradients(x, dys, matrices)


_matmuls.defvjp(lambda *inputs: (_matmuls(*inputs), inputs), _matmuls_backward)


class Epilogues(NamedTuple):
    alone: Epilogue
    saving: Epilogue  # gate and up too, for the backward pass
    backward: Epilogue  # their gradients, and the gated values again


@functools.lru_cache  # With the same functions again, the kernels' traces are shared.
def _epilogues(gating: Gating) -> Epilogues:
    def backward(d_gated: jax.Array, gate: jax.Array, up: jax.Array) -> Sequence[jax.Array]:
        gated, pull_back = jax.vjp(gating, gate, up)
        return *pull_back(d_gated), gated

    return Epilogues(lambda *two: [gating(*two)], lambda *two: [gating(*two), *two], backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(epilogues: Epilogues, x: jax.Array, gate_up: list[Adapted], down: Adapted) -> jax.Array:
    [gated] = multiply(_terms(x, gate_up), epilogue=epilogues.alone)
    return _matmuls(gated, [down])[0]


def _mlp_forward(epilogues: Epilogues, x: jax.Array, gate_up: list[Adapted], down: Adapted) -> Any:
    gated, gate, up = multiply(_terms(x, gate_up), epilogue=epilogues.saving)
    return _matmuls(gated, [down])[0], (x, gate, up, gate_up, down)


def _mlp_backward(epilogues: Epilogues, saved: Any, dy: jax.Array) -> Any:
    x, gate, up, gate_up, down = saved
    d_gate, d_up, gated = multiply(
        _transposed_terms([dy], [down]), [gate, up], epilogue=epilogues.backward, transposed=True
    )
    return *_matmuls_backward((x, gate_up), [d_gate, d_up]), *_gradients(gated, [dy], [down])


_mlp.defvjp(_mlp_forward, _mlp_backward, optimize_remat=True)


def _terms(x: jax.Array, matrices: Sequence[Adapted]) -> list[Term]:
    """The adapters share one term, in which each B is zero at the others' ranks."""
    terms = [Term(x, [matrix.dense_for(x) for matrix in matrices])]
    a = _joined_a(matrices, x)
    bs = [
        jnp.pad(matrix.scaled_b.astype(x.dtype), ((0, 0), (ranks.start, len(a) - ranks.stop)))
        for matrix, ranks in zip(matrices, _ranks(matrices), strict=True)
    ]
    return [*terms, Term(dense_matmul(x, a), bs)] if len(a) else terms


def _transposed_terms(dys: Sequence[jax.Array], matrices: Sequence[Adapted]) -> list[Term]:
    terms = [Term(dy, [matrix.dense_for(dy)]) for dy, matrix in zip(dys, matrices, strict=True)]
    a = _joined_a(matrices, dys[0])
    return [*terms, Term(_d_narrow(dys, matrices), [a])] if len(a) else terms


def _gradients(
    x: jax.Array, dys: Sequence[jax.Array], matrices: Sequence[Adapted]
) -> list[Adapted]:
    """XLA drops those that nothing reads, and shares the narrow products with the terms."""
    narrow = dense_matmul(x, _joined_a(matrices, x))
    d_a = dense_matmul(_d_narrow(dys, matrices).T, x.T)
    return [
        dataclasses.replace(
            m,
            weight=None if is_packed(m.weight) else dense_matmul(dy.T, x.T).astype(m.weight.dtype),
            a=d_a[ranks].astype(m.a.dtype),
            b=dense_matmul(dy.T, narrow[:, ranks].T).astype(m.b.dtype) * m.scale,
        )
        for dy, m, ranks in zip(dys, matrices, _ranks(matrices), strict=True)
    ]


def _ranks(matrices: Sequence[Adapted]) -> list[slice]:
    edges = itertools.accumulate((matrix.rank for matrix in matrices), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _joined_a(matrices: Sequence[Adapted], x: jax.Array) -> jax.Array:
    a = jnp.concatenate([matrix.a for matrix in matrices], dtype=x.dtype)
    return jnp.pad(a, ((0, -len(a) % DEPTH), (0, 0)))


def _d_narrow(dys: Sequence[jax.Array], matrices: Sequence[Adapted]) -> jax.Array:
    parts = [dense_matmul(dy, matrix.scaled_b.T) for dy, matrix in zip(dys, matrices, strict=True)]
    joined = jnp.concatenate(parts, axis=1)
    return jnp.pad(joined, ((0, 0), (0, -joined.shape[1] % DEPTH)))
