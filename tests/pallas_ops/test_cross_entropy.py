import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import cross_entropy, linear_cross_entropy


def check(backend, rows, vocabulary, dtype, tolerance, loss_scale=1.0):
    rng = np.random.default_rng(0)
    x, head = (
        rng.normal(size=(rows, 64)).astype(dtype),
        rng.normal(0, 0.1, (vocabulary, 64)).astype(dtype),
    )
    targets, mask = rng.integers(vocabulary, size=rows), np.arange(rows) % 3 != 1
    targets[0], targets[-1], targets[1] = 0, vocabulary - 1, -100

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
