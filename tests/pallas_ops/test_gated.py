"""An MLP's gate as the epilogue of the matvec with gate and up."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model.feed_forward import geglu, swiglu
from pallas_ops import QuantizedWeight, quantized_matmul, rms_norm
from pallas_ops.quantized import matvec
from pallas_ops.quantized.gated import gated_product, takes_gate
from tests.pallas_ops.random_ggml import abstract_weight, packed, random_weight

GATES = {
    swiglu: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    geglu: lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.fixture(autouse=True)
def small_matrices_are_planned_as_large_ones(monkeypatch):
    """One warpgroup a strip. Only the very smallest load their tiles directly."""
    module = sys.modules[matvec.__module__]
    monkeypatch.setattr(module, "MANY_STRIPS", 0)
    monkeypatch.setattr(module, "MANY_STRIPS_OF_SEVERAL", 0)
    monkeypatch.setattr(module, "MOST_DIRECT_WEIGHTS", 2 * 32 * 1024)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def gate_and_up(kind, rows, columns):
    """Packed, and in float64."""
    data, dense = random_weight(kind, 2 * rows, columns)
    weights = [QuantizedWeight.from_ggml(half, kind, (rows, columns)) for half in np.split(data, 2)]
    return weights, np.split(np.float64(dense), 2)


def check(backend, gating, kind, rows, columns, vectors, dtype=jnp.bfloat16):
    """From the norm to the product with down, which reads what the epilogue wrote."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, (2, vectors, 1, columns)).astype(dtype)
    gain = rng.normal(0, 0.3, columns).astype(np.float32)
    weights, (gate, up) = gate_and_up(kind, rows, columns)

    def run(x, y, gain, weights, down):
        normed, _ = rms_norm(x, gain, residual=y, implementation="pallas")
        hidden = gated_product(gating, normed, *weights, backend.implementation)
        return hidden, quantized_matmul(hidden, down, implementation=backend.implementation)

    def float64():
        total = np.float64(x) + np.float64(y)
        normed = total / np.sqrt(np.mean(total**2, axis=-1, keepdims=True)) * gain
        hidden = GATES[gating](normed @ gate.T) * (normed @ up.T)
        return hidden, hidden @ random_weight("Q8_0", 32, rows)[1].T

    tolerance = 1.2e-2 if dtype == jnp.bfloat16 else 2e-3
    backend.check(run, (x, y, gain, weights, packed("Q8_0", 32, rows)), float64, tolerance)


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("gating", "kind", "rows", "columns", "vectors", "dtype"),
    [
        (swiglu, "Q4_K", 32, 1024, 1, jnp.bfloat16),
        (geglu, "Q5_0", 32, 576, 5, jnp.bfloat16),
        slow(geglu, "Q6_K", 32, 2560, 1, jnp.bfloat16),
        slow(swiglu, "Q4_K", 32, 4096, 1, jnp.bfloat16),
        slow(swiglu, "Q8_0", 64, 576, 1, jnp.bfloat16),
        slow(swiglu, "IQ4_XS", 32, 1280, 2, jnp.float16),
        slow(swiglu, "Q4_K", 32, 5120, 8, jnp.bfloat16),
        slow(swiglu, "Q4_K", 1024, 1024, 5, jnp.bfloat16),
    ],
)
def test_a_gate_runs_as_the_epilogue(backend, gating, kind, rows, columns, vectors, dtype):
    check(backend, gating, kind, rows, columns, vectors, dtype)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("vectors", [1, 5])
def test_at_a_real_size(backend, vectors):
    check(backend, swiglu, "Q4_K", 5120, 4096, vectors)


@pytest.mark.parametrize("backend", ["lowered", slow("interpreted"), "gpu"], indirect=True)
def test_it_has_a_gradient(backend):
    x = np.random.default_rng(0).normal(0, 0.5, (2, 256)).astype(jnp.bfloat16)
    weights, (gate, up) = gate_and_up("Q4_K", 32, 256)

    def total(x, weights):
        return gated_product(swiglu, x, *weights, "pallas").astype(jnp.float32).sum()

    def float64():
        g, u = np.float64(x) @ gate.T, np.float64(x) @ up.T
        share = 1 / (1 + np.exp(-g))
        return (u * share * (1 + g * (1 - share))) @ gate + (g * share) @ up

    backend.check(jax.grad(total), (x, weights), float64, 1.2e-2)


@pytest.mark.parametrize(
    ("vectors", "kind", "rows", "implementation"),
    [
        (9, "Q4_K", 32, "pallas"),
        (1, "Q6_K", 32, "pallas"),
        (1, "Q4_K", 48, "pallas"),
        (1, "Q4_K", 32, "portable"),
        (1, "Q4_K", 32, "xla"),
    ],
)
def test_other_products_are_refused(vectors, kind, rows, implementation):
    x = jnp.zeros((vectors, 256), jnp.bfloat16)
    gate, up = abstract_weight("Q4_K", (32, 256)), abstract_weight(kind, (rows, 256))
    assert takes_gate(x[:1], gate, gate, "pallas")
    with pytest.raises(ValueError, match="a gated product needs"):
        gated_product(swiglu, x, gate, up, implementation)
