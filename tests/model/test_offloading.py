import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model import (
    DeltaRuleConfig,
    ExpertsConfig,
    LoraConfig,
    ModelConfig,
    Transformer,
    offloading,
    pieces,
)
from model.experts import ROUTING
from scops.formats.quantize import quantize_params
from tests.model.test_kernels import CONFIG, distance, gradients, packed_batch

LLAMA = ModelConfig(512, 16, 2, 2, 1, 8, 24)
GEMMA = dataclasses.replace(
    LLAMA,
    architecture="gemma4",
    mixers=("window",),
    sliding_window=8,
    shared_kv_layers=1,
    layer_embedding_width=8,
)
MIXTURE = dataclasses.replace(
    LLAMA,
    architecture="qwen3_5_moe",
    mixers=("delta_rule", "attention"),
    delta_rule=DeltaRuleConfig(1, 2, 8, 8),
    experts=ExpertsConfig(4, 2, 16),
)


def random_variables(model):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.initial_variables, jax.random.key(0))
    return jax.tree.map(lambda x: rng.normal(x.ndim == 1, 0.2, x.shape).astype("f4"), shapes)


@pytest.mark.parametrize("config", [LLAMA, pytest.param(GEMMA, marks=pytest.mark.slow)])
def test_offloading_and_uneven_pieces_change_no_gradient(config, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 16)
    model = Transformer(config, lora=LoraConfig(2))
    arguments = random_variables(model), {}, packed_batch(2, 23)
    plain = gradients(model, *arguments)
    assert distance(gradients(model.clone(remat="offload"), *arguments), plain) < 1e-5


@pytest.mark.parametrize(("most_tokens", "arrays"), [(46, 2), (45, 1)])
def test_only_activations_go_to_the_host_and_of_many_tokens_fewer(most_tokens, arrays, monkeypatch):
    monkeypatch.setattr(offloading, "MOST_KEEPING_TOKENS", most_tokens)
    model = Transformer(dataclasses.replace(LLAMA, layers=3), remat="offload")

    def pull_back(variables):
        return jax.vjp(lambda own: model.apply(own, *packed_batch(2, 23), method="loss"), variables)

    saved = jax.make_jaxpr(pull_back)(random_variables(model)).out_avals
    away = [array.shape for array in saved if array.memory_space == offloading.HOST]
    assert away == [(2, 23, LLAMA.width)] * arrays * 2  # The last layer's stay.


@pytest.mark.slow
def test_a_packed_base_goes_through_in_pieces_too(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 16)
    monkeypatch.setattr(offloading, "MOST_KEEPING_TOKENS", 16)
    config = ModelConfig(512, 32, 2, 2, 1, 16, 32)
    model = Transformer(config, lora=LoraConfig(2))
    adapter = random_variables(model)
    frozen = {"params": quantize_params(adapter.pop("params"), config, "q8_0")}
    arguments = adapter, frozen, packed_batch(2, 23)
    plain = gradients(model, *arguments)
    assert distance(gradients(model.clone(remat="offload"), *arguments), plain) < 1e-5


@pytest.mark.slow
def test_a_loss_on_the_routers_alone_reaches_the_offloaded_layers():
    model, tokens = Transformer(MIXTURE), packed_batch(2, 23)[0]

    def gradient(model):
        def loss(variables):
            _, sown = model.apply(variables, tokens, method="hidden", mutable=ROUTING)
            return jnp.square(sown[ROUTING]["layers_0"]["mlp"]["gate"]["choices"][0].logits).sum()

        return jax.jit(jax.grad(loss))(random_variables(model))

    assert distance(gradient(model.clone(remat="offload")), gradient(model)) < 1e-5


def test_what_offloading_cannot_follow_is_refused():
    model = Transformer(LLAMA, remat="offload")
    with pytest.raises(ValueError, match="takes no mutable collections"):
        model.apply(random_variables(model), np.zeros((1, 4), int), capture_intermediates=True)


def test_on_a_gpu_the_inputs_lie_on_the_host(gpu, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 256)
    model, batch = Transformer(CONFIG, jnp.bfloat16, "pallas", remat="offload"), packed_batch()
    variables = jax.jit(model.initial_variables)(jax.random.key(0))
    step = jax.jit(jax.grad(lambda variables: model.apply(variables, *batch, method="loss")))
    on_host = step.lower(variables).compile().memory_analysis().host_temp_size_in_bytes
    assert on_host >= (CONFIG.layers - 1) * 3 * batch[0].size * CONFIG.width * 2
    plain = gradients(model.clone(remat="full"), variables, {}, batch)
    assert distance(step(variables), plain) < 0.02
