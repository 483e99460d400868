"""The whole model through the kernels, against the same model in float32 through the references."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from model import DeltaRuleConfig, KVCache, LoraConfig, ModelConfig, Transformer
from model.transformer import REMAT_LEVELS
from pallas_ops.dispatch import repeatable
from pallas_ops.weights import dense, map_packed
from scops.formats import load_model
from tests.generation.test_through_kernels import random_weights
from tests.pallas_ops.conftest import backend  # noqa: F401

CONFIG = ModelConfig(512, 256, 2, 4, 2, 64, 512)
GGUFS = ["llama-Q4_K_M.gguf", "qwen2-Q5_K_M.gguf", "qwen3-Q6_K.gguf"]


def distance(tree, reference):
    difference = jax.tree.map(lambda a, b: a.astype(jnp.float32) - b, tree, reference)
    return float(optax.tree.norm(difference) / optax.tree.norm(reference))


def packed_batch(rows=2, length=300):
    tokens = np.random.default_rng(0).integers(509, size=(rows, length + 1))
    segments, positions = np.divmod(np.tile(np.arange(length), (rows, 1)), 170)
    return tokens[:, :-1], tokens[:, 1:], positions > 20, positions, segments


def gradients(model, trained, frozen, batch):
    return jax.jit(
        jax.grad(lambda trained, frozen: model.apply(trained | frozen, *batch, method="loss"))
    )(trained, frozen)


def decoded(model, variables, tokens):
    """The logits after a prefill of 120 tokens, and after each further one."""
    prefill = jax.jit(functools.partial(model.apply, method="prefill"))
    decode = jax.jit(functools.partial(model.apply, method="decode"))
    cache = KVCache.empty(model.config, 1, 256, model.dtype)
    logits, cache = prefill(variables, tokens, np.int32([120]), cache)
    rows = [logits]
    for token in tokens.T[120:]:
        logits, cache = decode(variables, token, cache)
        rows.append(logits)
    return jnp.concatenate(rows)


def with_adapter(loaded):
    """A LoRA model on `loaded`, and an adapter that is not zero."""
    model = Transformer(loaded.config, lora=LoraConfig())
    shapes = jax.eval_shape(model.initial_variables, jax.random.key(0))["lora"]
    rng = np.random.default_rng(0)
    return model, {
        "lora": jax.tree.map(
            lambda leaf: rng.normal(0, 0.02, leaf.shape).astype(np.float32), shapes
        )
    }


@pytest.mark.slow
@pytest.mark.parametrize("remat", REMAT_LEVELS)
@pytest.mark.parametrize("trained", ["params", "lora"])
@pytest.mark.parametrize("backend", ["lowered", "gpu"], indirect=True)
def test_many_rows_take_the_fused_matmuls(backend, trained, remat):  # noqa: F811
    """Qwen2's projections have biases, and k and v are too narrow for the kernel."""
    config = dataclasses.replace(CONFIG, architecture="qwen2")
    lora = LoraConfig(targets=("all", "lm_head"), tokens=(3, 5)) if trained == "lora" else None
    model = Transformer(config, jnp.float16, "pallas", lora, remat)
    frozen = {name: random_weights(model, name, 0.05) for name in {"params", trained}}
    own, batch = map_packed(dense, {trained: frozen.pop(trained)}), packed_batch(2, 512)

    def run(own, model=model):
        return gradients(model, own, frozen, batch), model.apply(own | frozen, batch[0])

    traced = str(jax.make_jaxpr(run)(own))
    assert "gated_matmul_backward" in traced and "fused_matmul" in traced
    exact = model.clone(dtype=jnp.float32, kernels="xla", remat="none")
    backend.check(run, (own,), lambda: jax.jit(run, static_argnums=1)(own, exact), 1e-2)


def test_a_training_step_lowers_to_our_kernels():
    model = Transformer(CONFIG, jnp.bfloat16, "pallas")
    variables = jax.eval_shape(model.initial_variables, jax.random.key(0))
    step = jax.jit(
        jax.grad(lambda variables: model.apply(variables, *packed_batch(), method="loss"))
    )
    text = step.trace(variables).lower(lowering_platforms=("cuda",)).as_text()
    for kernel in (
        "attention_forward",
        "attention_backward",
        "norm_forward",
        "norm_backward",
        "cross_entropy",
    ):
        assert kernel in text


@pytest.mark.slow
def test_recomputing_changes_no_gradient():
    model = Transformer(ModelConfig(64, 32, 2, 2, 1, 16, 64))
    variables, tokens = (
        jax.jit(model.initial_variables)(jax.random.key(0)),
        np.arange(20).reshape(2, 10),
    )
    batch = tokens, tokens + 1, tokens > 2
    plain, *others = (
        gradients(model.clone(remat=level), variables, {}, batch) for level in REMAT_LEVELS
    )
    assert max(distance(other, plain) for other in others) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "full"])
def test_a_precise_model_is_nearer_to_float32(remat):
    model = Transformer(ModelConfig(64, 32, 12, 2, 1, 16, 64), kernels="xla", remat=remat)
    variables = jax.jit(model.initial_variables)(jax.random.key(0))
    variables = optax.tree.cast(variables, jnp.bfloat16)
    tokens = np.arange(60).reshape(2, 30)
    rounding = {"xla_allow_excess_precision": False}  # as between a GPU's kernels
    exact, plain, precise = (
        jax.jit(model.clone(**fields).apply, compiler_options=rounding)(variables, tokens)
        for fields in ({}, {"dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16, "precise": True})
    )
    assert (precise != precise.astype(jnp.bfloat16)).mean() > 0.99
    assert distance(precise, exact) < 0.6 * distance(plain, exact)


@pytest.mark.parametrize("kernels", ["pallas", "portable", "triton"])
@pytest.mark.parametrize("name", GGUFS)
def test_decoding_a_gguf_gives_the_logits_of_one_float32_pass(gpu, shared, name, kernels):
    loaded = load_model(str(shared / "models" / name))
    model, adapter = with_adapter(loaded)
    variables, tokens = loaded.variables | adapter, packed_batch(1, 140)[0]
    expected = jax.jit(model.clone(kernels="xla").apply)(variables, tokens)[0, 119:]

    error, rounding = (
        distance(decoded(model.clone(dtype=jnp.float16, kernels=name), variables, tokens), expected)
        for name in (kernels, "xla")
    )
    assert error < min(1.5 * rounding, 1e-2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_qlora_gradients_are_as_close_to_float32_as_the_references_are(gpu, shared, dtype):
    loaded = load_model(str(shared / "models" / GGUFS[0]))
    model, adapter = with_adapter(loaded)
    exact, fast, plain = (
        gradients(
            model.clone(dtype=dtype, kernels=kernels, remat="full"),
            adapter,
            loaded.variables,
            packed_batch(),
        )
        for dtype, kernels in ((jnp.float32, "xla"), (dtype, "pallas"), (dtype, "xla"))
    )
    assert distance(fast, exact) < min(
        1.5 * distance(plain, exact), 0.1 if dtype == jnp.bfloat16 else 0.015
    )


def test_a_hybrid_trains_and_decodes_as_closely_to_float32_as_the_references_do(gpu):
    shape = ModelConfig(512, 256, 2, 2, 1, 256, 512, architecture="qwen3_5", rope_dim=64)
    mixers = {"mixers": ("delta_rule", "attention"), "delta_rule": DeltaRuleConfig(2, 6)}
    model = Transformer(dataclasses.replace(shape, **mixers), kernels="xla")
    variables = jax.jit(model.initial_variables)(jax.random.key(0))
    variables = jax.tree.map(lambda weight: 4 * weight if weight.ndim > 1 else weight, variables)
    tokens = packed_batch(1, 140)[0]
    exact = gradients(model, variables, {}, packed_batch())
    logits = jax.jit(model.apply)(variables, tokens)[0, 119:]

    def errors(kernels):
        fast = model.clone(dtype=jnp.bfloat16, kernels=kernels)
        trained = distance(gradients(fast, variables, {}, packed_batch()), exact)
        return np.array([trained, distance(decoded(fast, variables, tokens), logits)])

    np.testing.assert_array_less(errors("pallas"), np.minimum(1.5 * errors("xla"), 0.05))


def test_repeatable_gradients_are_bit_identical(gpu):
    model = Transformer(CONFIG, jnp.bfloat16, "pallas")
    variables, batch = (
        jax.jit(model.initial_variables)(jax.random.key(0)),
        packed_batch(4, 2048)[:3],
    )
    step = jax.jit(
        jax.grad(lambda variables: model.apply(variables, *batch, method="loss")),
        compiler_options={"xla_gpu_deterministic_ops": True},
    )
    with repeatable(True):
        first, *others = (step(variables) for _ in range(5))
    assert [distance(other, first) for other in others] == [0] * 4
    assert (
        distance(
            first, gradients(model.clone(dtype=jnp.float32, kernels="xla"), variables, {}, batch)
        )
        < 3e-2
    )
