import functools
import sys

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model.feed_forward import swiglu
from pallas_ops import QuantizedWeight, quantized_matmul, rms_norm
from pallas_ops.formulas import elementwise, formula_of
from pallas_ops.quantized import expansion, matmul, matvec, quantized_matmuls
from pallas_ops.quantized.kinds import KINDS
from tests.pallas_ops.random_ggml import abstract_weight, file_bytes, packed, random_weight

RARE = ("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0")
every_backend = pytest.mark.parametrize(
    "backend", ["xla", "lowered", "interpreted", "gpu", "triton"], indirect=True
)


@pytest.fixture(autouse=True)
def small_matrices_are_fetched_too(monkeypatch):
    """Or one vector would reach the copy engine only at real sizes. `portable` loads directly."""
    monkeypatch.setattr(sys.modules[matvec.__module__], "MOST_DIRECT_WEIGHTS", 0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("kind", [slow(kind) if kind in RARE else kind for kind in KINDS])
def test_repacking_loses_nothing(kind):
    """With scales of either sign and any size, subnormal ones too."""
    shape = (75, 768 if KINDS[kind].is_k_quant else 608)
    data, expected = random_weight(kind, *shape, largest=(1e-36, 1e38))
    data, expected = data.copy(), expected.copy()
    data[3] = expected[3] = 0  # as when an embedding grows
    weight = QuantizedWeight.from_ggml(data, kind, shape)
    np.testing.assert_array_equal(weight.dequantize(), expected)
    np.testing.assert_array_equal(weight.to_ggml(), data)
    rows = np.array([[0, 74, 17], [33, 48, -2]])
    np.testing.assert_array_equal(weight.take(rows), expected[rows])


def test_every_exponent_of_mxfp4_is_kept():
    data = np.zeros((256, 17), np.uint8)
    data[:, 0], data[:, 1] = np.arange(256), 0x91
    weight = QuantizedWeight.from_ggml(data, "MXFP4", (256, 32))
    np.testing.assert_array_equal(weight.to_ggml(), data)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4)
    # On a CPU, XLA takes the two scales that are subnormal in float32 for zero.
    np.testing.assert_array_equal(weight.dequantize()[2:], expected[2:])


@pytest.mark.parametrize("kind", KINDS)
def test_the_packed_size_is_near_the_files(kind):
    shape = (192, 256 if KINDS[kind].is_k_quant else 576)
    growth = abstract_weight(kind, shape).nbytes / file_bytes(kind, shape)
    assert growth == pytest.approx(KINDS[kind].growth)
    limits = {"MXFP4": 1.06, "Q2_K": 1.2, "IQ3_S": 1.26, "IQ3_XXS": 1.41} | dict.fromkeys(RARE, 2.8)
    assert growth <= limits.get(kind, 1.05)


def check(backend, kinds_and_rows, columns, vectors, dtype=jnp.bfloat16, outliers=False):
    x = np.random.default_rng(0).normal(size=(vectors, columns))
    if outliers:
        x[:, 32:64] = 3000
    x = x.astype(dtype)
    backend.check(
        functools.partial(quantized_matmuls, implementation=backend.implementation),
        (x, [packed(kind, rows, columns) for kind, rows in kinds_and_rows]),
        lambda: [
            x.astype(np.float64) @ random_weight(kind, rows, columns)[1].T
            for kind, rows in kinds_and_rows
        ],
        5e-3 if dtype == jnp.bfloat16 else 1e-3,
    )


@every_backend
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "vectors", "dtype"),
    [
        ("Q4_K", 32, 2048, 1, jnp.bfloat16),
        ("Q5_K", 40, 768, 2, jnp.bfloat16),
        ("Q6_K", 16, 5120, 8, jnp.float16),
        ("Q4_0", 48, 96, 3, jnp.bfloat16),
        ("Q4_1", 16, 32, 7, jnp.float16),
        ("Q5_0", 48, 576, 1, jnp.bfloat16),
        ("Q5_1", 32, 896, 1, jnp.bfloat16),
        ("Q8_0", 32, 576, 4, jnp.bfloat16),
        ("IQ4_XS", 16, 1024, 1, jnp.bfloat16),
        slow("Q3_K", 16, 512, 1, jnp.bfloat16),
        slow("IQ4_NL", 32, 576, 2, jnp.float16),
        slow("IQ3_S", 16, 512, 1, jnp.bfloat16),
        slow("IQ3_XXS", 16, 256, 8, jnp.bfloat16),
        slow("Q2_K", 16, 512, 1, jnp.float16),
        slow("MXFP4", 32, 96, 1, jnp.bfloat16),
        slow("IQ2_XS", 16, 256, 1, jnp.bfloat16),
    ],
)
def test_matvec(backend, kind, rows, columns, vectors, dtype):
    check(backend, [(kind, rows)], columns, vectors, dtype)


@every_backend
def test_mixed_types_in_one_kernel_with_outliers(backend):
    check(backend, [("Q4_K", 24), ("Q6_K", 16)], 1024, 1, outliers=True)


@every_backend
@pytest.mark.parametrize(("kind", "columns"), [("Q4_K", 2560), slow("Q4_0", 1312)])
def test_a_short_last_step_counts_each_tile_once(backend, kind, columns):
    check(backend, [(kind, 32)], columns, 1)


def normed_and_gated(x, y, gain, weights, implementation):
    normed, total = rms_norm(elementwise(jnp.add)(x, y), gain, residual=y, implementation="pallas")
    inputs = normed, swiglu(x, y)
    return total, [quantized_matmuls(z, weights, implementation=implementation) for z in inputs]


@pytest.mark.parametrize(
    "backend",
    ["lowered", slow("interpreted"), slow("interpreted portable"), "gpu", "gpu portable"],
    indirect=True,
)
def test_a_formula_runs_as_the_prologue(backend):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, (2, 1, 2560)).astype(jnp.bfloat16)
    gain = rng.normal(size=2560).astype(np.float32)
    kinds = "Q4_K", "Q6_K"

    def float64():
        x64, y64 = np.float64(x), np.float64(y)
        total = x64 + 2 * y64
        inputs = total / np.sqrt(np.mean(total**2)) * gain, x64 / (1 + np.exp(-x64)) * y64
        return total, [[z @ random_weight(kind, 32, 2560)[1].T for kind in kinds] for z in inputs]

    run = functools.partial(normed_and_gated, implementation=backend.implementation)
    arguments = x, y, gain, [packed(kind, 32, 2560) for kind in kinds]
    backend.check(run, arguments, float64, 6e-3)
    if backend.name == "gpu":
        assert "norm_forward/" not in jax.jit(run).lower(*arguments).compile().as_text()


mosaic_backends = pytest.mark.parametrize(
    "backend",
    ["lowered", "interpreted", slow("interpreted portable"), "gpu", "gpu portable"],
    indirect=True,
)


@mosaic_backends
@pytest.mark.parametrize(
    ("prologue", "columns", "ranks", "dtype"),
    [
        ("norm", 2048, [8, 3], jnp.bfloat16),
        slow("norm", 4096, [16, 16], jnp.bfloat16),
        slow("swiglu", 2816, [1, 6], jnp.bfloat16),
        slow("norm", 256, [32, 20], jnp.float16),
    ],
)
def test_adapters_ride_along(backend, prologue, columns, ranks, dtype):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, (2, 1, columns)).astype(dtype)
    gain = rng.normal(size=columns).astype(np.float32)
    kinds = "Q4_K", "IQ4_XS"  # These are launched apart.
    riders = [
        rng.normal(0, 0.02, (rank, columns)).astype(dtype if index else np.float32)
        for index, rank in enumerate(ranks)
    ]

    def run(x, y, gain, weights, riders):
        normed, _ = rms_norm(x, gain, residual=y, implementation="xla")
        z = normed if prologue == "norm" else swiglu(x, y)
        return quantized_matmuls(z, weights, implementation=backend.implementation, riders=riders)

    def float64():
        x64, y64 = np.float64(x), np.float64(y)
        normed = (x64 + y64) / np.sqrt(np.mean((x64 + y64) ** 2)) * gain
        z = normed if prologue == "norm" else x64 / (1 + np.exp(-x64)) * y64
        products = [z @ random_weight(kind, 32, columns)[1].T for kind in kinds]
        return products + [z @ np.float64(rider).T for rider in riders]

    weights = [packed(kind, 32, columns) for kind in kinds]
    tolerance = 6e-3 if dtype == jnp.bfloat16 else 1e-3
    backend.check(run, (x, y, gain, weights, riders), float64, tolerance)


@pytest.mark.parametrize("backend", [slow("interpreted"), "gpu"], indirect=True)
def test_riders_have_gradients(backend):
    rng = np.random.default_rng(0)
    x, rider = (rng.normal(size=(rows, 256)).astype(jnp.bfloat16) for rows in (1, 8))

    def total(x, rider, weight):
        products = quantized_matmuls(x, [weight], implementation="pallas", riders=[rider])
        return sum(product.astype(jnp.float32).sum() for product in products)

    def float64():
        rows = np.vstack([random_weight("Q4_K", 16, 256)[1], np.float64(rider)])
        return rows.sum(0, keepdims=True), np.tile(np.float64(x), (8, 1))

    arguments = x, rider, packed("Q4_K", 16, 256)
    backend.check(jax.grad(total, (0, 1)), arguments, float64, 6e-3)


@mosaic_backends
@pytest.mark.parametrize(("vectors", "columns"), [(5, 1024), slow(2, 1280), slow(3, 4096)])
def test_a_norm_lays_a_few_vectors_out_for_the_matvec(backend, vectors, columns):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, (2, vectors, 1, columns)).astype(jnp.bfloat16)
    gain = rng.normal(size=columns).astype(np.float32)

    def run(x, y, gain, weight):
        normed, total = rms_norm(x, gain, residual=y, implementation="pallas")
        return (
            normed,
            total,
            quantized_matmul(normed, weight, implementation=backend.implementation),
        )

    def float64():
        total = np.float64(x) + np.float64(y)
        normed = total / np.sqrt(np.mean(total**2, axis=-1, keepdims=True)) * gain
        return normed, total, normed @ random_weight("Q4_K", 32, columns)[1].T

    backend.check(run, (x, y, gain, packed("Q4_K", 32, columns)), float64, 6e-3)


def test_a_formula_is_lost_once_its_result_is_changed():
    def trace(x):
        gated = swiglu(x, x)
        assert formula_of(gated) and not formula_of(2 * gated)

    jax.eval_shape(trace, jnp.zeros((1, 8)))


@pytest.mark.parametrize("backend", [slow("interpreted"), "gpu"], indirect=True)
def test_products_keep_their_order_when_types_are_launched_apart(backend):
    check(backend, [("Q4_K", 48), ("IQ3_S", 16), ("Q4_K", 32)], 512, 1)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_a_short_last_step_on_one_warpgroup(backend):
    check(backend, [("IQ4_XS", 10240), ("IQ4_XS", 48)], 2560, 1)


@pytest.mark.parametrize("backend", ["gpu", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "vectors"),
    [("Q4_K", 10240, 4096, 1), ("Q6_K", 512, 14336, 8), ("IQ4_XS", 512, 17408, 1)],
)
def test_large_matvec(backend, kind, rows, columns, vectors):
    check(backend, [(kind, rows)], columns, vectors)


@pytest.mark.parametrize(
    ("kind", "rows", "columns", "tokens", "dtype"),
    [
        ("Q4_K", 128, 1280, 16, jnp.bfloat16),
        ("Q6_K", 200, 512, 9, jnp.float16),
        ("Q5_0", 72, 576, 40, jnp.bfloat16),
        ("IQ4_XS", 64, 256, 32, jnp.bfloat16),
        slow("Q5_K", 64, 256, 64, jnp.bfloat16),
        slow("Q8_0", 32, 384, 130, jnp.bfloat16),
        slow("Q4_0", 16, 256, 16, jnp.float16),
        slow("Q4_1", 16, 32, 9, jnp.float16),
        slow("Q5_1", 16, 256, 16, jnp.bfloat16),
        slow("Q2_K", 16, 256, 16, jnp.bfloat16),
        slow("Q3_K", 16, 256, 16, jnp.bfloat16),
        slow("IQ3_S", 16, 256, 16, jnp.bfloat16),
        slow("IQ3_XXS", 16, 256, 16, jnp.float16),
        slow("MXFP4", 16, 256, 16, jnp.bfloat16),
    ],
)
def test_matmul(backend, kind, rows, columns, tokens, dtype):
    check(backend, [(kind, rows)], columns, tokens, dtype)


@every_backend
@pytest.mark.parametrize("tokens", [2, 16])
def test_float32_products_are_not_rounded_on_the_way(backend, tokens):
    """Scales of 1 and whole inputs make every sum exact, in more bits than bfloat16 has."""
    rng = np.random.default_rng(0)
    levels = rng.integers(-127, 128, (32, 8, 32), np.int8)
    blocks = np.concatenate([np.ones((32, 8, 1), np.float16).view(np.int8), levels], axis=-1)
    weight = QuantizedWeight.from_ggml(blocks.tobytes(), "Q8_0", (32, 256))
    x = rng.integers(-3, 4, (tokens, 256))
    backend.check(
        functools.partial(
            quantized_matmuls, implementation=backend.implementation, dtype="float32"
        ),
        (x.astype(jnp.bfloat16), [weight]),
        lambda: x @ levels.reshape(32, 256).T,
        1e-6,
    )


@pytest.mark.parametrize(
    "backend", ["lowered portable", slow("interpreted portable"), "gpu portable"], indirect=True
)
@pytest.mark.parametrize(
    ("kinds_and_rows", "columns", "tokens", "dtype"),
    [
        ([("Q4_K", 24), ("Q6_K", 16)], 4608, 1, jnp.bfloat16),
        slow([("Q5_0", 48)], 576, 3, jnp.float16),
        slow([("Q4_K", 120), ("Q6_K", 32)], 512, 9, jnp.bfloat16),
        slow([("IQ4_NL", 40)], 384, 9, jnp.float16),
    ],
)
def test_the_kernels_of_other_cards(backend, kinds_and_rows, columns, tokens, dtype):
    check(backend, kinds_and_rows, columns, tokens, dtype)


@pytest.mark.parametrize("backend", ["gpu portable"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_the_kernels_of_other_cards_at_a_real_size(backend, tokens):
    check(backend, [("Q4_K", 4096)], 14336, tokens)


def test_a_matmul_of_mixed_types_with_split_columns_and_outliers(backend, monkeypatch):
    monkeypatch.setattr(matmul, "multiprocessors", lambda: 3)
    check(backend, [("Q4_K", 120), ("Q6_K", 128), ("Q4_K", 96)], 1280, 16, outliers=True)


@pytest.mark.parametrize("backend", ["gpu", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "tokens"),
    [("Q4_K", 10240, 4096, 24), ("Q6_K", 4096, 14336, 64), ("Q8_0", 4096, 4096, 512)],
)
def test_large_matmul(backend, kind, rows, columns, tokens):
    check(backend, [(kind, rows)], columns, tokens)


@pytest.mark.parametrize("backend", ["xla", "gpu", "triton"], indirect=True)
@pytest.mark.parametrize(("kind", "rows", "columns"), [("Q5_K", 40, 768), ("Q5_0", 48, 576)])
def test_many_rows_and_their_gradient(backend, kind, rows, columns):
    rng, dense = np.random.default_rng(0), random_weight(kind, rows, columns)[1].astype(np.float64)
    x, dy = (rng.normal(size=(2, 300, size)).astype(jnp.bfloat16) for size in (columns, rows))

    def value_and_gradient(x, dy, weight):
        y, pullback = jax.vjp(
            lambda x: quantized_matmul(x, weight, implementation=backend.implementation), x
        )
        return y, *pullback(dy)

    expected = x.astype(np.float64) @ dense.T, dy.astype(np.float64) @ dense
    backend.check(value_and_gradient, (x, dy, packed(kind, rows, columns)), lambda: expected, 5e-3)


def check_expansion(backend, kind, rows, columns, dtype=jnp.bfloat16):
    rounded = np.float64(random_weight(kind, rows, columns)[1].astype(dtype))
    weight = packed(kind, rows, columns)
    backend.check(lambda weight: expansion.expand(weight, dtype), (weight,), lambda: rounded, 0)


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize(("kind", "dtype"), [("Q4_K", jnp.bfloat16), ("Q6_K", jnp.float16)])
def test_an_expanded_weight_is_ggmls_rounded_once(backend, kind, dtype):
    check_expansion(backend, kind, 128, 256, dtype)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
def test_every_type_expands(backend, kind):
    check_expansion(backend, kind, 192, 768)


def test_the_backward_pass_keeps_only_the_packed_weight():
    weight = packed("Q5_K", 40, 768)
    pullback = jax.eval_shape(
        lambda x: jax.vjp(lambda x: quantized_matmul(x, weight), x)[1], jnp.zeros((64, 768))
    )
    assert (
        sum(saved.size * saved.dtype.itemsize for saved in jax.tree.leaves(pullback))
        <= weight.nbytes
    )


def test_bad_arguments_are_named():
    data = random_weight("Q5_K", 40, 768)[0]
    for kind, shape, message in [
        ("NVFP4", (40, 768), "NVFP4"),
        ("Q5_K", (40, 700), "256"),
        ("Q5_K", (41, 768), "21648"),
    ]:
        with pytest.raises(ValueError, match=message):
            QuantizedWeight.from_ggml(data.tobytes(), kind, shape)
    with pytest.raises(ValueError, match="floats, not of int32"):
        quantized_matmul(jnp.zeros((3, 768), int), packed("Q5_K", 40, 768))
    with pytest.raises(ValueError, match=r"\(3, 512\).*\(40, 768\)"):
        quantized_matmul(jnp.zeros((3, 512)), packed("Q5_K", 40, 768))
