"""Matmuls with adapters and the gated MLP, and their gradients, against PyTorch in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model.feed_forward import geglu, swiglu
from pallas_ops import QuantizedWeight, fused
from tests.conftest import oracle
from tests.pallas_ops.random_ggml import random_weight

pytestmark = pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)

SCALE = 1.5


def reglu(gate, up):
    return jax.nn.relu(gate) * up


def matrix(rng, outputs, inputs, rank, kind, dtype):
    """As the op takes it, and as the oracle does."""
    a = (rng.normal(size=(rank, inputs)) / inputs**0.5).astype(dtype)
    b = (rng.normal(size=(outputs, rank)) / max(rank, 1) ** 0.5).astype(dtype)
    if kind == "dense":
        weight = values = (rng.normal(size=(outputs, inputs)) / inputs**0.5).astype(dtype)
    else:
        data, values = random_weight(kind, outputs, inputs)
        weight = QuantizedWeight.from_ggml(data, kind, (outputs, inputs))
    return fused.Adapted(weight, a, b, SCALE), (values.reshape(outputs, inputs), a, b)


def check(backend, ours, theirs, rows, shapes, ranks, kind="dense", dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    made = [
        matrix(rng, *shape, rank, kind, dtype) for shape, rank in zip(shapes, ranks, strict=True)
    ]
    matrices, values = zip(*made, strict=True)
    x = rng.normal(size=(rows, shapes[0][1])).astype(dtype)
    dys = [rng.normal(size=y.shape).astype(dtype) for y in jax.eval_shape(ours, x, matrices)]

    def trained(matrices):
        parts = (part for matrix in matrices for part in matrix[kind != "dense" :])
        return [part for part in parts if min(part.shape)]

    def run(x, matrices, dys):
        ys, pull_back = jax.vjp(ours, x, matrices)
        dx, gradients = pull_back(dys)
        return ours(x, matrices), ys, dx, trained((d.weight, d.a, d.b) for d in gradients)

    def float64():
        torch = oracle("torch")
        x64, parts = jax.tree.map(
            lambda array: torch.tensor(np.float64(array), requires_grad=True), (x, values)
        )
        ys = theirs(x64, [weight + SCALE * b @ a for weight, a, b in parts])
        cotangents = [torch.tensor(np.float64(dy)) for dy in dys]
        gradients = torch.autograd.grad(ys, [x64, *trained(parts)], cotangents)
        return [tensor.detach().numpy() for tensor in (*ys, *ys, *gradients)]

    backend.check(run, (x, matrices, dys), float64, 8e-3 if dtype == jnp.bfloat16 else 1e-3)


def check_matmuls(backend, *arguments, **options):
    def theirs(x, matrices):
        return [x @ matrix.T for matrix in matrices]

    check(backend, fused.matmuls, theirs, *arguments, **options)


def check_mlp(backend, gating, rows, width, ffn_width, ranks, **options):
    def ours(x, matrices):
        return [fused.gated_mlp(gating, x, *matrices)]

    def theirs(x, matrices):
        from torch.nn.functional import gelu, relu, silu

        gate, up, down = matrices
        activations = {swiglu: silu, geglu: partial(gelu, approximate="tanh"), reglu: relu}
        return [(activations[gating](x @ gate.T) * (x @ up.T)) @ down.T]

    shapes = [(ffn_width, width)] * 2 + [(width, ffn_width)]
    check(backend, ours, theirs, rows, shapes, ranks, **options)


def test_matmuls_of_which_some_have_adapters(backend):
    check_matmuls(backend, 256, [(256, 256)] * 3, [8, 0, 60], kind="Q4_K")


def test_a_dense_mlp(backend):
    check_mlp(backend, swiglu, 256, 256, 256, [0, 0, 0])


def test_an_mlp_with_adapters(backend):
    check_mlp(backend, geglu, 256, 256, 256, [16, 16, 16], dtype=jnp.float16)


def test_a_gate_with_a_derivative_of_its_own(backend):
    check_mlp(backend, reglu, 256, 256, 256, [0, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2304, 4096])
def test_more_tiles_than_blocks_and_a_short_last_band(backend, rows):
    if backend.name == "interpreted":
        pytest.skip("too large for the interpreter")
    check_mlp(backend, swiglu, rows, 768, 5120, [16, 16, 16])
    check_matmuls(backend, rows, [(5120, 768), (256, 768)], [16, 16])
