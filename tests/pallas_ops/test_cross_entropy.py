import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import cross_entropy, linear_cross_entropy
from pallas_ops.cross_entropy import powers, token_log_probs


def check(backend, rows, vocabulary, dtype, tolerance, loss_scale=1.0, width=64, edit=None):
    rng = np.random.default_rng(0)
    x, head = (
        rng.normal(size=(rows, width)).astype(dtype),
        rng.normal(0, 0.1, (vocabulary, width)).astype(dtype),
    )
    targets, mask = rng.integers(vocabulary, size=rows), np.arange(rows) % 3 != 1
    targets[0], targets[-1], targets[1] = 0, vocabulary - 1, -100
    if edit:
        edit(x, head, targets)

    def scaled_loss(x, head, targets, mask):
        return loss_scale * linear_cross_entropy(
            x, head, targets, mask, implementation=backend.implementation
        )

    def float64():
        wide_x, wide_head = x.astype(np.float64)[mask], head.astype(np.float64)
        weights = np.exp(wide_x @ wide_head.T)
        weights /= weights.sum(1, keepdims=True)
        chosen = np.arange(len(weights)), targets[mask]
        loss, dx = -np.log(weights[chosen]).sum(), np.zeros(x.shape)
        weights[chosen] -= 1
        dx[mask] = weights @ wide_head
        return loss_scale * loss, loss_scale * dx, loss_scale * weights.T @ wide_x

    backend.check(
        jax.value_and_grad(scaled_loss, (0, 1)),
        (x, head.astype(np.float32), targets, mask),
        float64,
        tolerance,
    )


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "tolerance"), [(384, jnp.bfloat16, 5e-3), (19584, jnp.float16, 1e-3)]
)
def test_value_and_gradients(backend, vocabulary, dtype, tolerance):
    check(backend, 3, vocabulary, dtype, tolerance, loss_scale=64.0)


def far_from_zero(x, head, targets):
    """All logits of one row would overflow and of another vanish. Two rows have a towering one."""
    head[:, 0], x[:, 0] = 1, 0
    x[2:4, 0] = 200, -200
    x[5:7] = 300 * head[targets[5]] * (np.arange(x.shape[1]) > 0)


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize("edit", [None, far_from_zero])
def test_for_many_rows_the_softmax_is_the_products_epilogue(backend, edit, monkeypatch):
    monkeypatch.setattr(powers, "LEAST_ROWS", 256)
    monkeypatch.setattr(cross_entropy.pallas, "losses_and_gradients", None)
    rows, vocabulary = (2304, 4224) if backend.name == "gpu" else (256, 256)
    check(backend, rows, vocabulary, jnp.bfloat16, 5e-3, edit=edit)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_the_epilogue_at_a_real_size_in_uneven_chunks(backend, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 2**27)
    check(backend, 2304, 50304, jnp.bfloat16, 5e-3, width=768)


@pytest.mark.parametrize("backend", ["xla"], indirect=True)
def test_uneven_chunks_and_ids_past_16_bits(backend, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 2**20)
    monkeypatch.setattr(cross_entropy, "CHUNK_UNIT", 2)
    check(backend, 11, 70001, jnp.float32, 2e-6)


def test_more_than_two_to_the_31_logits_are_right_to_the_last_row(gpu):
    rows, vocabulary = 16384, 151936
    x = jax.random.normal(jax.random.key(0), (rows, 64), jnp.bfloat16)
    head = 0.1 * jax.random.normal(jax.random.key(1), (vocabulary, 64), jnp.bfloat16)
    targets, last_only = jnp.full(rows, vocabulary - 1), jnp.arange(rows) == rows - 1
    loss, dx = jax.jit(jax.value_and_grad(linear_cross_entropy))(x, head, targets, last_only)
    wide_head = np.asarray(head, np.float64)
    weights = np.exp(wide_head @ np.asarray(x[-1], np.float64))
    np.testing.assert_allclose(loss, np.log(weights.sum() / weights[-1]), rtol=1e-3)
    np.testing.assert_allclose(
        np.asarray(dx[-1], np.float64),
        weights @ wide_head / weights.sum() - wide_head[-1],
        atol=2e-3,
    )
    assert not dx[:-1].any()


def test_a_frozen_head_costs_no_matmul_and_none_is_done_twice():
    def matmuls(argnums):
        arguments = jnp.ones((4, 8)), jnp.ones((16, 8)), jnp.zeros(4, int), jnp.ones(4, bool)
        return str(jax.make_jaxpr(jax.grad(linear_cross_entropy, argnums))(*arguments)).count(
            "dot_general"
        )

    assert (matmuls(0), matmuls((0, 1))) == (2, 3)


def test_a_target_past_the_vocabulary_is_not_clamped_silently():
    assert jnp.isnan(
        linear_cross_entropy(
            jnp.ones((1, 8)), jnp.ones((16, 8)), jnp.array([16]), jnp.array([True])
        )
    )


def test_weights_are_not_taken_for_a_mask():
    with pytest.raises(ValueError, match="booleans, not of float32"):
        linear_cross_entropy(jnp.ones((1, 8)), jnp.ones((16, 8)), jnp.array([3]), jnp.array([0.5]))


def check_log_probs(backend, shape, vocabulary, dtype, tolerance, size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(*shape, 64)).astype(dtype)
    head = rng.normal(0, 0.1, (vocabulary, 64)).astype(dtype).astype(np.float32)
    targets = rng.integers(vocabulary, size=shape)
    cotangents = rng.normal(0, size, shape).astype(np.float32)
    cotangents[0, 1] = 0

    def value_and_gradients(x, head, targets, cotangents):
        def log_probs(x, head):
            return token_log_probs(x, head, targets, implementation=backend.implementation)

        value, pullback = jax.vjp(log_probs, x, head)
        return value, *pullback(cotangents)

    def float64():
        probs = np.exp(x.astype(np.float64) @ head.T)
        probs /= probs.sum(-1, keepdims=True)
        is_target = targets[..., None] == np.arange(vocabulary)
        d_logits = (is_target - probs) * cotangents[..., None]
        d_head = np.einsum("btv,btw->vw", d_logits, x.astype(np.float64))
        return np.log(probs[is_target]).reshape(shape), d_logits @ head, d_head

    backend.check(value_and_gradients, (x, head, targets, cotangents), float64, tolerance)


def test_log_probs_under_cotangents_that_would_overflow_float16(backend):
    check_log_probs(backend, (1, 3), 384, jnp.float16, 1e-3, size=1000)


def test_large_logits_are_not_rounded_to_16_bits(backend):
    rng = np.random.default_rng(0)
    x, head = (rng.normal(0.7, 0.2, (rows, 64)).astype(jnp.bfloat16) for rows in (3, 49152))
    logits = x.astype(np.float64) @ head.astype(np.float64).T  # near 32, where a step is 0.25
    backend.check(
        lambda *arguments: token_log_probs(*arguments, implementation=backend.implementation),
        (x, head, np.arange(3)),
        lambda: logits.diagonal() - np.log(np.exp(logits).sum(axis=1)),
        1e-5,
    )


def check_capped(backend, rows, vocabulary, cap, spread):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 64)).astype(jnp.bfloat16)
    head = rng.normal(0, spread / 8, (vocabulary, 64)).astype(jnp.bfloat16)
    targets = np.r_[vocabulary - 1, rng.integers(vocabulary, size=rows - 1)]
    options = {"cap": cap, "implementation": backend.implementation}
    tanh = np.tanh(np.float64(x) @ np.float64(head).T / cap)
    log_probs = cap * tanh - np.log(np.exp(cap * tanh).sum(1, keepdims=True))
    is_target = targets[:, None] == np.arange(vocabulary)
    d_logits = (np.exp(log_probs) - is_target) * (1 - tanh**2)
    backend.check(
        lambda x, head: token_log_probs(x, head, targets, **options),
        (x, head),
        lambda: log_probs[is_target],
        3e-6,
    )
    backend.check(
        jax.value_and_grad(
            lambda x, head: linear_cross_entropy(x, head, targets, targets >= 0, **options), (0, 1)
        ),
        (x, head),
        lambda: (
            -log_probs[is_target].sum(),
            d_logits @ np.float64(head),
            d_logits.T @ np.float64(x),
        ),
        1e-2,
    )


def test_capped_logits_leave_the_padding_out(backend):
    check_capped(backend, 2, 257, cap=2.0, spread=2)


@pytest.mark.parametrize("backend", ["lowered", "gpu"], indirect=True)
def test_capped_logits_over_gemmas_vocabulary(backend):
    check_capped(backend, 40 if backend.name == "gpu" else 1, 262144, cap=30.0, spread=8)


@pytest.mark.parametrize("cap", [0, -30.0, np.inf, np.nan])
def test_a_bad_cap_is_named(cap):
    with pytest.raises(ValueError, match="positive and at most 10,000"):
        token_log_probs(jnp.ones((1, 8)), jnp.ones((16, 8)), jnp.array([3]), cap=cap)


def test_an_odd_vocabulary_is_padded(backend):
    check_log_probs(backend, (1, 3), 257, jnp.bfloat16, 5e-3, size=1)


@pytest.mark.parametrize("backend", ["xla"], indirect=True)
def test_log_probs_in_uneven_chunks(backend, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 2**13)
    monkeypatch.setattr(cross_entropy, "CHUNK_UNIT", 2)
    check_log_probs(backend, (3, 5), 301, jnp.float32, 2e-6, size=1e-6)


def test_log_probs_multiply_again_only_for_a_trained_head():
    def matmuls(argnums):
        def total(x, head):
            return token_log_probs(x, head, jnp.zeros(4, int)).sum()

        program = jax.make_jaxpr(jax.grad(total, argnums))(jnp.ones((4, 8)), jnp.ones((16, 8)))
        return str(program).count("dot_general")

    assert (matmuls(0), matmuls((0, 1))) == (2, 4)


def test_an_unknown_target_has_a_log_prob_of_nan_and_no_gradient():
    def known_total(x, head):
        log_probs = token_log_probs(x, head, jnp.array([16, -100]))
        return jnp.nansum(log_probs), log_probs

    arguments = jnp.ones((2, 8)), jnp.ones((16, 8))
    gradients, log_probs = jax.jit(jax.grad(known_total, (0, 1), has_aux=True))(*arguments)
    assert np.isnan(log_probs).all()
    assert not any(gradient.any() for gradient in gradients)
