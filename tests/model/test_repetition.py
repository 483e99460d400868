"""Layers share a trace, unless someone is looking at them one by one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model import ModelConfig, Transformer, feed_forward

TOKENS = np.arange(12).reshape(2, 6)


@pytest.fixture(scope="module")
def model():
    return Transformer(ModelConfig(32, 16, 5, 2, 1, 8, 32))


@pytest.fixture(scope="module")
def variables(model):
    return jax.jit(model.initial_variables)(jax.random.key(0))


def logits(model, variables):
    return jax.jit(lambda variables: model.apply(variables, TOKENS))(variables)


def test_the_shared_trace_gives_each_layer_its_own_weights(model, variables):
    np.testing.assert_allclose(logits(model, variables), model.apply(variables, TOKENS), atol=1e-6)


def test_a_deep_model_traces_two_layers_and_sees_an_edit_to_them(model, variables, monkeypatch):
    before, calls = logits(model, variables), []
    monkeypatch.setattr(feed_forward, "swiglu", lambda gate, up: calls.append(1) or gate * up)
    assert not np.allclose(logits(model, variables), before, atol=1e-6)
    assert len(calls) == 2  # The first layer has no residual stream yet.


def test_an_interceptor_changes_only_the_layer_that_it_names(model, variables):
    def silence(call, args, kwargs, context):
        output = call(*args, **kwargs)
        return (
            0 * output
            if context.module.path == ("layers_3", "mlp") and context.method_name == "__call__"
            else output
        )

    with nn.intercept_methods(silence):
        intercepted = logits(model, variables)
    zeroed = jax.tree.map(lambda leaf: leaf, variables)
    zeroed["params"]["layers_3"]["mlp"]["down_proj"]["weight"] = jnp.zeros((16, 32))
    np.testing.assert_allclose(intercepted, logits(model, zeroed), atol=1e-6)
    assert not np.allclose(intercepted, logits(model, variables), atol=1e-6)


@pytest.mark.parametrize("options", [{"fp8": True}, {"kernels": "pallas"}], ids=str)
def test_an_mlp_that_could_be_one_op_still_shows_its_projections(options):
    model = Transformer(ModelConfig(32, 256, 1, 4, 4, 64, 512), jnp.bfloat16, **options)
    variables = jax.eval_shape(model.initial_variables, jax.random.key(0))
    tokens, seen = np.zeros((1, 1024), np.int32), set()

    def watch(call, args, kwargs, context):
        seen.add((context.module.name, context.method_name))
        return call(*args, **kwargs)

    with nn.intercept_methods(watch):
        jax.eval_shape(lambda variables: model.apply(variables, tokens), variables)
    assert {("gate_proj", "finish"), ("down_proj", "__call__")} <= seen

    _, sown = jax.eval_shape(
        lambda variables: model.apply(variables, tokens, capture_intermediates=True), variables
    )
    assert "down_proj" in sown["intermediates"]["layers_0"]["mlp"]
