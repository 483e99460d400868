"""The Triton route without a GPU. test_quantized.py holds it to its cases on one."""

import os
import subprocess
import sys
import types
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import QuantizedWeight
from pallas_ops.quantized.kinds import KINDS

CASES = [  # kind, rows, columns, vectors, dtype
    ("Q4_K", 24, 2304, 1, "bfloat16"),
    ("Q5_K", 40, 768, 2, "float16"),
    ("Q6_K", 17, 512, 8, "bfloat16"),
    ("Q4_0", 48, 96, 3, "bfloat16"),
    ("Q4_1", 150, 32, 5, "float16"),
    ("Q5_0", 48, 576, 1, "bfloat16"),
    ("Q5_1", 32, 896, 1, "float16"),
    ("Q8_0", 33, 608, 4, "float16"),
]


def random_blocks(rng, kind, rows, columns):
    layout = KINDS[kind]
    blocks = rng.integers(256, size=(rows * columns // layout.block_weights, layout.block_bytes), dtype=np.uint8)
    scales = (rng.normal(size=(len(blocks), layout.terms)) * 1e-4).astype(np.float16)
    blocks[:, layout.coarse_start :][:, : 2 * layout.terms] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


def interpreted_call(*arrays, kernel, name, out_shape, grid, **options):
    """Stands in for `jax_triton.triton_call`, and gives the arrays to Triton's interpreter as torch tensors."""
    import torch

    def run(*arrays):
        out = np.full(out_shape.shape, np.nan, out_shape.dtype)
        buffers = [*map(np.array, arrays), out]
        kernel[grid](
            *(torch.from_numpy(a.view(np.uint8)).view(getattr(torch, a.dtype.name)) for a in buffers), **options
        )
        return out

    return jax.pure_callback(run, out_shape, *arrays)


def interpret_every_case():
    sys.modules["jax_triton"] = types.SimpleNamespace(triton_call=interpreted_call)
    from pallas_ops.quantized.triton_matvec import matvec

    rng = np.random.default_rng(0)
    for kind, rows, columns, vectors, dtype in CASES:
        data = random_blocks(rng, kind, rows, columns)
        weight = QuantizedWeight.from_ggml(data, kind, (rows, columns))
        dense = gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(np.float64)
        for outlier in (1, 3000):
            x = rng.normal(size=(vectors, columns))
            x[:, 3:9] = outlier
            x = x.astype(jnp.dtype(dtype))
            (result,), expected = matvec(x, (weight,)), x.astype(np.float64) @ dense.T
            assert (result.shape, result.dtype) == (expected.shape, x.dtype)
            error = np.linalg.norm(np.asarray(result, np.float64) - expected) / np.linalg.norm(expected)
            assert error <= (5e-3 if dtype == "bfloat16" else 1e-3), (kind, outlier, error)
            print(kind, outlier, error)


def test_the_interpreted_kernel_agrees_with_gguf():
    """In a process of its own, because Triton reads TRITON_INTERPRET once, as it is imported."""
    pytest.importorskip("triton")
    pytest.importorskip("torch")
    settings = {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == set(KINDS)


if __name__ == "__main__":
    interpret_every_case()
