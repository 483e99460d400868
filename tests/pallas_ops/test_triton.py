"""The Triton route without a GPU. test_quantized.py holds it to its cases on one."""

import logging
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import dispatch, flash_attention, quantized, quantized_matmul
from pallas_ops.quantized.kinds import KINDS
from tests.conftest import oracle
from tests.pallas_ops.random_ggml import abstract_weight, packed, random_weight

CASES = [  # kind, rows, columns, vectors, dtype
    ("Q4_K", 16, 2304, 1, "bfloat16"),
    ("Q5_K", 17, 512, 2, "float16"),
    ("Q6_K", 16, 512, 8, "bfloat16"),
    ("Q4_0", 40, 96, 3, "bfloat16"),
    ("Q4_1", 20, 32, 2, "float16"),
    ("Q5_0", 32, 576, 1, "bfloat16"),
    ("Q5_1", 32, 896, 1, "float16"),
    ("Q8_0", 20, 608, 1, "float16"),
]
MORE_CASES = [
    ("Q2_K", 16, 256, 1, "float16"),
    ("Q3_K", 16, 256, 1, "float16"),
    ("IQ4_XS", 16, 256, 1, "float16"),
    ("IQ4_NL", 16, 96, 1, "float16"),
    ("IQ3_S", 16, 256, 1, "float16"),
    ("IQ2_XS", 16, 256, 1, "float16"),
    ("MXFP4", 16, 96, 1, "float16"),
]


def interpreted_call(*arrays, kernel, name, out_shape, grid, **options):
    """Stands in for `jax_triton.triton_call`, and gives Triton's interpreter torch tensors."""
    import torch

    def run(*arrays):
        out = np.full(out_shape.shape, np.nan, out_shape.dtype)
        buffers = [*map(np.array, arrays), out]
        kernel[grid](
            *(
                torch.from_numpy(a.view(np.uint8)).view(getattr(torch, a.dtype.name))
                for a in buffers
            ),
            **options,
        )
        return out

    return jax.pure_callback(run, out_shape, *arrays)


def interpret(cases, outliers):
    sys.modules["jax_triton"] = types.SimpleNamespace(triton_call=interpreted_call)
    from pallas_ops.quantized.triton_matvec import matvec

    rng = np.random.default_rng(0)
    for kind, rows, columns, vectors, dtype in cases:
        weight = packed(kind, rows, columns)
        dense = random_weight(kind, rows, columns)[1].astype(np.float64)
        for outlier in outliers:
            x = rng.normal(size=(vectors, columns))
            x[:, 3:9] = outlier
            x = x.astype(jnp.dtype(dtype))
            (result,), expected = matvec(x, (weight,), x.dtype), x.astype(np.float64) @ dense.T
            assert (result.shape, result.dtype) == (expected.shape, x.dtype)
            error = np.linalg.norm(np.asarray(result, np.float64) - expected) / np.linalg.norm(
                expected
            )
            # The interpreter truncates to bfloat16 where a GPU rounds, which doubles the error.
            assert error <= (5e-3 if dtype == "bfloat16" else 1e-3), (kind, outlier, error)
            print(kind, outlier, error)


SUITES = {"linear": (CASES, (1, 3000)), "tables and few bits": (MORE_CASES, (1,))}


@pytest.mark.parametrize(
    "suite", ["linear", pytest.param("tables and few bits", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_the_interpreted_kernel_agrees_with_gguf(suite):
    """In a process of its own, because Triton reads TRITON_INTERPRET once, as it is imported."""
    oracle("triton")
    oracle("torch")
    settings = {
        "TRITON_INTERPRET": "1",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    done = subprocess.run(
        [sys.executable, __file__, suite], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {
        case[0] for case in SUITES[suite][0]
    }


@pytest.mark.parametrize(
    ("kind", "columns", "vectors", "capability"),
    [
        ("Q4_K", 4096, 1, 80),
        ("Q5_0", 576, 2, 90),
        pytest.param("IQ4_XS", 1024, 1, 80, marks=pytest.mark.slow),
    ],
)
def test_the_compiled_kernel_reads_16_bytes_at_once(
    monkeypatch, tmp_path, kind, columns, vectors, capability
):
    triton = oracle("triton")
    from triton.backends.compiler import GPUTarget

    from pallas_ops.quantized.triton_matvec import matvec

    names, compiled = {"bfloat16": "*bf16", "float16": "*fp16", "int8": "*i8", "int32": "*i32"}, []

    def compile_call(*arrays, kernel, name, out_shape, grid, num_warps, num_stages, **constants):
        pointers = [names[array.dtype.name] for array in (*arrays, out_shape)]
        signature = dict(
            zip(kernel.arg_names, pointers + ["constexpr"] * len(constants), strict=True)
        )
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": True}
        compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))
        return jnp.zeros_like(out_shape)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "jax_triton", types.SimpleNamespace(triton_call=compile_call))
    x = jax.ShapeDtypeStruct((vectors, columns), jnp.bfloat16)
    matvec.eval_shape(x, (abstract_weight(kind, (4000, columns)),), x.dtype)
    assert compiled[0].asm["ptx"].count("ld.global.v4") == KINDS[kind].bits + 16 * vectors
    assert (
        compiled[0].asm["ttgir"].count("convert_layout") <= vectors
    )  # Only the results move between threads.


@pytest.fixture
def notices(monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "_announced", set())
    caplog.set_level(logging.INFO, "pallas_ops")
    return caplog


def test_a_failed_build_and_a_missing_package_are_named(monkeypatch, notices):
    monkeypatch.setattr(dispatch, "_compute_capability", lambda: 8)
    monkeypatch.setattr(quantized, "_portable_obstacle", quantized._portable_obstacle.__wrapped__)
    monkeypatch.setattr(quantized, "matvec", types.SimpleNamespace(lower=lambda *_: 1 / 0))
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    arguments = jnp.zeros((1, 32), jnp.bfloat16), abstract_weight("Q4_0", (16, 32))
    jax.eval_shape(quantized_matmul, *arguments)
    assert "xla (pallas needs a Hopper GPU; portable cannot be built for this card" in notices.text
    assert "; triton needs jax_triton" in notices.text
    with pytest.raises(dispatch.UnsupportedError, match="triton needs jax_triton"):
        jax.eval_shape(
            lambda x, weight: quantized_matmul(x, weight, implementation="triton"), *arguments
        )


def test_portable_attention_passes_pallas_over_and_says_why_it_falls_back(monkeypatch, notices):
    monkeypatch.setattr(dispatch, "_compute_capability", lambda: 9)
    q, ids = jnp.zeros((1, 8, 2, 64), jnp.bfloat16), jnp.zeros((1, 8), int)
    jax.eval_shape(
        lambda q: flash_attention(q, q, q, segment_ids=ids, implementation="portable"), q
    )
    assert "attention: xla (cudnn takes no segment ids)" in notices.text


if __name__ == "__main__":
    interpret(*SUITES[sys.argv[1]])
