"""The model that a run starts from: its weights, its tokenizer, and which of the weights train."""

import logging

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from model import ModelConfig
from pallas_ops.weights import Weight, dense, map_packed, packed_weights
from scops.config import Config
from scops.data import train_tokenizer
from scops.errors import UserError
from scops.formats import LoadedModel, load_model, load_tokenizer
from scops.text import Tokenizer
from scops.training.placement import placed
from scops.training.step import Variables

logger = logging.getLogger(__name__)


def load_source(config: Config, dtype: DTypeLike, mesh: Mesh | None) -> LoadedModel | None:
    if config.model.source is None:
        return None
    source = load_model(
        config.model.source,
        dtype=dtype if config.lora else jnp.float32,
        quantize=config.model.quantize,
        mesh=mesh,
    )
    if source.lora and source.lora != config.lora:
        raise UserError(
            f"{config.model.source} holds an adapter, {source.lora}. Give the same lora settings to train that "
            "adapter further, or merge it first with `scops export`."
        )
    return source


def choose_tokenizer(
    config: Config, source: LoadedModel | None, own: Tokenizer | None
) -> Tokenizer:
    if config.model.tokenizer is not None:
        return load_tokenizer(config.model.tokenizer)
    if source is None:
        assert config.model.vocab_size is not None
        return own or train_tokenizer(config.data, config.model.vocab_size)
    if source.tokenizer is None:
        raise UserError(f"{config.model.source} has no tokenizer; name one with model.tokenizer")
    return source.tokenizer


def model_shape(config: Config, source: LoadedModel | None, tokenizer: Tokenizer) -> ModelConfig:
    length = config.data.seq_len
    shape = (
        source.config
        if source
        else config.model.new_model(vocab_size=tokenizer.vocab_size, max_length=length)
    )
    if (
        tokenizer.vocab_size > shape.vocab_size
    ):  # JAX would clamp the ids past the end without a word.
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model only {shape.vocab_size}"
        )
    if length > shape.max_length:
        logger.warning(
            "data.seq_len (%d) is past the model's own length (%d).", length, shape.max_length
        )
    return shape


def split_source(
    config: Config, source: LoadedModel | None, mesh: Mesh | None
) -> tuple[Variables, Variables]:
    """The source's variables that stay frozen, and those that train."""
    if source is None:
        return {}, {}
    if config.lora:
        return {"params": source.params}, {"lora": source.lora_params} if source.lora else {}

    def unpack(weight: Weight) -> jax.Array:
        sharding = placed(jax.ShapeDtypeStruct(weight.shape, jnp.float32), mesh).sharding
        return jax.jit(dense, out_shardings=sharding)(weight)

    if packed_weights(source.params):
        logger.warning(
            "Training every weight unpacks %s to float32; with lora it would stay packed.",
            source.source,
        )
    return {}, {"params": map_packed(unpack, source.params)}
