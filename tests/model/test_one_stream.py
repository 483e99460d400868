"""One stream's fused kernels, wired as the model wires them, against float32 through XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model import KVCache, LoraConfig, ModelConfig, Transformer
from model.lora import DROPOUT, RANKS, dropout_keys, own_ranks
from model.mixers import Runs
from tests.generation.test_through_kernels import random_weights
from tests.pallas_ops.conftest import backend  # noqa: F401

CONFIG = ModelConfig(32, 256, 1, 4, 2, 64, 256, architecture="qwen2")  # It has biases.

pytestmark = pytest.mark.parametrize(
    "backend",
    ["lowered", pytest.param("interpreted", marks=pytest.mark.slow), "gpu"],
    indirect=True,
)


def check(backend, model, variables, tokens):  # noqa: F811
    """The final states of a run of tokens, after 70 random keys."""
    rng = np.random.default_rng(0)
    cache = KVCache.empty(CONFIG, 1, 128, jnp.float16)
    pools = jax.tree.map(lambda pool: rng.normal(size=pool.shape).astype(pool.dtype), cache.layers)
    blocks = cache.next_tokens(CONFIG)._replace(starts=jnp.int32([70]))
    if len(tokens) > 1:
        blocks = blocks.split(Runs(len(tokens), is_tentative=True))

    def extend(variables, pools, dtype=jnp.float16, kernels="pallas"):
        own = model.clone(dtype=dtype, kernels=kernels)
        pools = jax.tree.map(lambda pool: pool.astype(dtype), pools)
        return own.apply(variables, np.int32(tokens)[:, None], blocks, pools, method="extend")

    def float32():
        return jax.jit(extend, static_argnums=(2, 3))(variables, pools, jnp.float32, "xla")

    # Blocks of attention read, and hide, what another writes.
    racy = dataclasses.replace(backend, detects_races=False)
    racy.check(extend, (variables, pools), float32, 3e-3)


@pytest.mark.parametrize(("rank", "feature"), [(16, None), (5, None), (16, RANKS), (8, DROPOUT)])
def test_one_token_with_an_adapter(backend, rank, feature):  # noqa: F811
    model = Transformer(CONFIG, lora=LoraConfig(rank, dropout=0.5))
    variables = {name: random_weights(model, name, 0.05) for name in ("params", "lora")}
    if feature == RANKS:
        variables[RANKS] = own_ranks(variables["lora"], jnp.arange(rank)[None, None] < 6)
    if feature == DROPOUT:
        variables[DROPOUT] = dropout_keys(variables["lora"], jax.random.key(0)[None])
    check(backend, model, variables, [3])


def test_without_biases_the_next_kernels_add_an_adapters_parts(backend):  # noqa: F811
    model = Transformer(ModelConfig(32, 256, 1, 4, 2, 64, 512), lora=LoraConfig(16))
    variables = {name: random_weights(model, name, 0.05) for name in ("params", "lora")}
    check(backend, model, variables, [3])


def test_a_run_of_drafted_tokens(backend):  # noqa: F811
    model = Transformer(CONFIG)
    check(backend, model, {"params": random_weights(model, "params", 0.05)}, [3, 1, 4, 1, 5])
