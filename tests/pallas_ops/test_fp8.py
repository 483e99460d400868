"""Against float64 products of operands that NumPy has rounded."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from model import LoraConfig, ModelConfig, Transformer
from model.feed_forward import swiglu
from pallas_ops import QuantizedWeight, dispatch, fp8, rms_norm
from pallas_ops.fp8.crossing import jit_in_fp8
from pallas_ops.fp8.norm import rms_norm_for_fp8
from pallas_ops.fused import Adapted
from pallas_ops.weights import matmuls
from scops.runtime import CUBLAS_ONLY
from tests.pallas_ops.random_ggml import packed, random_weight

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
BFLOAT16 = 2**-8  # the rounding of a result, and room for a GPU's shorter sums


@pytest.fixture(autouse=True)
def _has_fp8():
    if obstacle := fp8.obstacle():
        pytest.skip(obstacle)


def normal(seed, *shape, std=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(0, std, shape), jnp.bfloat16)


def rounded(x, dtype):
    x = np.asarray(x, np.float64)
    scale = 2.0 ** np.ceil(np.log2(abs(x).max() / float(ml_dtypes.finfo(dtype).max)))
    return (x / scale).astype(dtype).astype(np.float64) * scale


def error(result, expected):
    return np.linalg.norm(np.asarray(result, np.float64) - expected) / np.linalg.norm(expected)


def both_passes(x, weights, cotangents):
    products, pull_back = jax.vjp(lambda x, weights: fp8.matmuls(x, weights), x, weights)
    return products, *pull_back(cotangents)


def mlp(x, weights, **options):
    gate_up = fp8.matmuls(x, weights[:2], **options)
    return fp8.gated_matmul(swiglu, *gate_up, Adapted.bare(weights[2]), **options)


@pytest.mark.parametrize(("x_std", "dy_std"), [(1, 1), (3e4, 1e-12), (1e-9, 1e6)])
def test_both_passes_multiply_rounded_operands_at_any_magnitude(x_std, dy_std):
    x = normal(0, 75, 96, std=x_std)
    weights = [normal(1, 128, 96, std=0.02).astype(jnp.float32), normal(2, 72, 96, std=5)]
    dys = [normal(3, 75, 128, std=dy_std), normal(4, 75, 72, std=dy_std / 250)]
    products, dx, d_weights = jax.jit(both_passes)(x, weights, dys)

    x8 = rounded(x, E4M3)
    pairs = [(rounded(w, E4M3), rounded(dy, E5M2)) for w, dy in zip(weights, dys, strict=True)]
    assert error(dx, sum(dy8 @ w8 for w8, dy8 in pairs)) < BFLOAT16
    for y, d_weight, weight, (w8, dy8) in zip(products, d_weights, weights, pairs, strict=True):
        assert error(y, x8 @ w8.T) < BFLOAT16
        assert error(d_weight, dy8.T @ x8) < BFLOAT16
        assert (y.dtype, d_weight.dtype) == (jnp.bfloat16, weight.dtype)


@pytest.mark.parametrize(("dy_std", "outlier"), [(1, 1), (1e-12, 1), (1e6, 100)])
def test_the_bound_on_a_gates_gradients_loses_nothing(dy_std, outlier):
    """Apart, the matmuls scale each gradient by its largest value."""
    x, dy = normal(0, 75, 256), normal(1, 75, 256, std=dy_std)
    gate, up, down = (normal(seed, 256, 256, std=0.1) for seed in (2, 3, 4))
    arguments = x, gate, up, down.at[0, 0].multiply(outlier)

    def apart(x, gate, up, down):
        return fp8.matmuls(swiglu(*fp8.matmuls(x, [gate, up])), [down])[0]

    def results(mlp):
        y, pull_back = jax.vjp(mlp, *arguments)
        return y, *pull_back(dy)

    together = results(lambda x, *weights: mlp(x, weights))
    for result, expected in zip(together, results(apart), strict=True):
        assert error(result, np.float64(expected)) < BFLOAT16


@pytest.mark.parametrize("b_std", [0.02, 1e4])  # With the second, the adapter's part is all.
def test_a_gates_gradients_count_the_adapter_after_it(b_std):
    x, dy = normal(0, 3, 25, 128), normal(1, 3, 25, 64)
    gate_up = [normal(2, 192, 128, std=0.1), normal(3, 192, 128, std=0.1)]
    down, a, b = normal(4, 64, 192, std=0.1), normal(5, 4, 192), normal(6, 64, 4, std=b_std)

    def together(x, a, b):
        return fp8.gated_matmul(swiglu, *fp8.matmuls(x, gate_up), Adapted(down, a, b, 2.0))

    def apart(x, a, b):
        gated = swiglu(*fp8.matmuls(x, gate_up))
        return fp8.matmuls(gated, [down])[0] + gated @ a.T @ (2 * b.T)

    def results(mlp):
        y, pull_back = jax.vjp(mlp, x, a, b)
        return y, *pull_back(dy)

    for result, expected in zip(results(together), results(apart), strict=True):
        assert error(result, np.float64(expected)) < BFLOAT16


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_kernel_casts_as_numpy_does_both_ways_round(backend, dtype):
    x, y = normal(0, 128, 192), normal(1, 128, 192)
    codes = [(np.float32(z) * factor).astype(dtype) for z, factor in ((x, 32), (-y, 0.25))]

    def cast(x, y):
        return fp8.pallas.cast(lambda x, y: (x, -y), (x, y), jnp.float32([32, 0.25]), dtype)

    backend.check(cast, (x, y), lambda: [(np.float64(z), np.float64(z).T) for z in codes], 0)


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
def test_an_mlp_through_the_kernel_gives_what_xla_does(backend):
    """A few of the gate's gradients round the other way."""
    x, dy = normal(0, 128, 64), normal(1, 128, 64)
    weights = [normal(2, 192, 64, std=0.1), normal(3, 192, 64, std=0.1), normal(4, 64, 192)]

    def results(x, weights, implementation="pallas"):
        y, pull_back = jax.vjp(functools.partial(mlp, implementation=implementation), x, weights)
        return y, *pull_back(dy)

    def through_xla():
        return jax.tree.map(np.float64, jax.jit(results, static_argnums=2)(x, weights, "xla"))

    backend.check(results, (x, weights), through_xla, 0.02)


@pytest.mark.parametrize("backend", ["xla", "lowered", "interpreted", "gpu"], indirect=True)
def test_a_norm_inside_the_cast_gives_what_one_before_it_does(backend):
    """The largest gain is far above the rest, and meets a column of almost nothing."""
    x, residual, dy, d_total = (normal(seed, 2, 64, 128) for seed in range(4))
    x, residual = (one.at[..., 3].multiply(1e-4) for one in (x, residual))
    gain, weight = jnp.linspace(0.5, 2, 128).at[3].set(1e4), normal(4, 128, 128, std=0.1)

    def results(norm, implementation, *arguments):
        def layer(x, residual, gain, weight):
            normed, total = norm(
                x, gain, residual=residual, eps=1e-9, implementation=implementation
            )
            return fp8.matmuls(normed, [weight], implementation=implementation)[0], total

        outputs, pull_back = jax.vjp(layer, *arguments)
        return *outputs, *pull_back((dy, d_total))

    arguments = x, residual, gain, weight
    inside = functools.partial(results, rms_norm_for_fp8, backend.implementation)
    before = functools.partial(results, rms_norm, "xla", *arguments)
    backend.check(inside, arguments, lambda: jax.tree.map(np.float64, before()), 0.02)


def before_a_norm(x, weight, residual, d_normed, d_total):
    """The gradients of a product that another jitted function adds to the stream, and norms."""
    product = jit_in_fp8(lambda x, weight: fp8.matmuls(x, [weight], implementation="pallas"))
    gain, options = jnp.ones(len(weight)), {"eps": 1e-6, "implementation": "pallas"}
    norm = jit_in_fp8(lambda y, residual: rms_norm_for_fp8(y, gain, residual, **options))
    _, pull_back = jax.vjp(lambda x, w, r: norm(*product(x, w), r), x, weight, residual)
    return pull_back((d_normed, d_total))


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize("width", [64, 2048])
def test_a_norms_gradient_reaches_the_product_before_it_in_fp8(backend, width):
    """The rows differ in size, and one is padding. They round from float32, not from 16 bits."""
    x, weight = normal(0, 64, 64), normal(1, width, 64, std=0.1)
    sizes = jnp.bfloat16(np.geomspace(1e-9, 1e-7, 64)).at[5].set(0)[:, None]
    residual, d_normed, d_total = (normal(seed, 64, width) for seed in (2, 3, 4))
    x8, w8 = rounded(x, E4M3), rounded(weight, E4M3)

    def exactly():
        total, upstream = x8 @ w8.T + np.float64(residual), np.float64(d_normed * sizes)
        squares = (total**2).mean(axis=1, keepdims=True)
        along = (upstream * total).mean(axis=1, keepdims=True) / squares
        dy = (upstream - total * along) / np.sqrt(squares) + np.float64(d_total * sizes)
        return rounded(dy, E5M2) @ w8, rounded(dy, E5M2).T @ x8, dy

    arguments = x, weight, residual, d_normed * sizes, d_total * sizes
    backend.check(before_a_norm, arguments, exactly, 0.02)


def test_a_gradient_crosses_a_call_that_is_inside_another_gradient():
    x, weight = normal(0, 16, 64), normal(1, 64, 64)

    def gradient(jit):
        layer = jit(lambda x, weight, probe: [fp8.matmuls(x, [weight])[0] + probe])
        probed = jax.value_and_grad(lambda probe, weight: layer(x, weight, probe)[0].sum())
        return jax.grad(lambda weight: probed(0 * x, weight)[0])(weight)

    assert error(gradient(jit_in_fp8), np.float64(gradient(jax.jit))) == 0


@pytest.mark.parametrize("fault", [np.inf, np.nan])
def test_a_norms_gradient_hides_no_fault(gpu, fault):
    x, weight, stream = normal(0, 64, 64), normal(1, 2048, 64), normal(2, 64, 2048)
    dx, _, _ = jax.jit(before_a_norm)(x, weight, stream, stream, stream.at[3, 5].set(fault))
    assert not np.isfinite(np.float32(dx[3])).any()


@pytest.mark.parametrize("lora", [None, LoraConfig()], ids=["full", "lora"])
def test_of_a_models_gradients_only_attentions_are_cast_as_they_stand(lora, monkeypatch):
    shape = ModelConfig(32, 64, 1, 3, 3, 64, 128)
    model = Transformer(shape, jnp.bfloat16, "pallas", lora, fp8=True)
    variables = jax.eval_shape(model.initial_variables, jax.random.key(0))
    cast, plain = fp8.casting.cast, []

    def watched(chosen, dtype, bounds, function, *arrays):
        if dtype == E5M2 and function is fp8.casting.unchanged:
            plain.append(arrays[0].shape[1])
        return cast(chosen, dtype, bounds, function, *arrays)

    def total(variables):
        return model.apply(variables, np.zeros((1, 128), np.int32), method="hidden").sum()

    monkeypatch.setattr(fp8.casting, "cast", watched)
    jax.eval_shape(jax.grad(total), variables)
    assert plain == [3 * 64] * 3  # q, k and v


def test_the_product_never_reads_a_norm_in_16_bits():
    def product(x):
        normed, _ = rms_norm_for_fp8(x, jnp.ones(64), x, eps=1e-6, implementation="pallas")
        return fp8.matmuls(normed, [normal(1, 64, 64)], implementation="pallas")

    training = jax.jit(lambda x: jax.vjp(product, x))
    program = training.trace(normal(0, 64, 64)).lower(lowering_platforms=("cuda",))
    assert "fp8_cast" in program.as_text() and "norm_forward" not in program.as_text()


def test_a_packed_weight_is_rounded_from_its_exact_values():
    weight, (_, values) = packed("Q4_K", 80, 256), random_weight("Q4_K", 80, 256)
    x, dy = normal(0, 40, 256), normal(1, 40, 80)
    (y,), dx, _ = jax.jit(both_passes)(x, [weight], [dy])
    assert error(y, rounded(x, E4M3) @ rounded(values, E4M3).T) < BFLOAT16
    assert error(dx, rounded(dy, E5M2) @ rounded(values, E4M3)) < BFLOAT16


@pytest.mark.parametrize("kind", QuantizedWeight.KINDS)
def test_a_packed_weights_bound_is_close_above_its_largest_value(kind):
    largest = abs(random_weight(kind, 80, 256)[1]).max()
    assert largest <= packed(kind, 80, 256).bound() <= 4 * largest


def test_a_narrow_matrix_keeps_its_bits_among_wide_ones():
    x, weights = normal(0, 3, 10, 64), [normal(1, 16, 64), normal(2, 64, 64)]
    narrow, wide = jax.jit(functools.partial(matmuls, in_fp8=True))(x, weights)
    exact = [np.float64(x) @ np.float64(weight).T for weight in weights]
    assert error(narrow, exact[0]) < BFLOAT16 < error(wide, exact[1]) < 0.05


def test_products_of_another_dtype_are_refused():
    with pytest.raises(ValueError, match="bfloat16, not float32"):
        fp8.matmuls(normal(0, 16, 64), [normal(1, 64, 64)], dtype=jnp.float32)


@pytest.mark.parametrize("rows", [16, 64])
def test_zeros_stay_zeros_and_no_fault_is_hidden(rows):
    x, weights, dys = normal(0, rows, 64), [normal(1, 64, 64)], [normal(2, rows, 64)]
    run = jax.jit(both_passes)
    assert not any(np.any(result) for result in jax.tree.leaves(run(x * 0, weights, [x * 0])))
    for fault in np.inf, np.nan:
        (y,), _, _ = run(x.at[3, 5].set(fault), weights, dys)
        _, dx, _ = run(x, weights, [dys[0].at[3, 5].set(fault)])
        assert not np.isfinite(np.float32(y[3])).any()
        assert not np.isfinite(np.float32(dx[3])).any()


@pytest.mark.parametrize(("capability", "has_fp8"), [(8.0, False), (8.6, False), (8.9, True)])
def test_a_card_without_fp8_is_refused(monkeypatch, capability, has_fp8):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(dispatch, "_compute_capability", lambda: capability)
    assert (fp8.obstacle() is None) == has_fp8
    if not has_fp8:
        with pytest.raises(dispatch.UnsupportedError, match="fp8 needs an NVIDIA GPU, Ada"):
            fp8.matmuls(normal(0, 16, 64), [normal(1, 64, 64)])


def test_every_product_reaches_the_cards_fp8_units(gpu):
    x, weights = normal(0, 256, 128), [normal(seed, 128, 128) for seed in range(3)]
    program = jax.jit(both_passes).lower(x, weights, [x, 2 * x, 3 * x]).compile(CUBLAS_ONLY)
    assert program.as_text().count('"__cublas$lt$matmul$f8"') == 9
