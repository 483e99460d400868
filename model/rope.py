"""Rotary position embeddings, in Hugging Face's layout: value i pairs with value i + head_dim / 2."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from model.config import ModelConfig


class Rotation(NamedTuple):
    """Both are float32 [batch, length, head_dim / 2]: bfloat16 cannot tell position 4095 from 4096."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, config: ModelConfig) -> "Rotation":
        frequencies = (_plain_frequencies(config) / frequency_divisors(config)).astype(np.float32)
        angles = positions[..., None].astype(jnp.float32) * frequencies
        return cls(jnp.cos(angles) * _amplitude(config), jnp.sin(angles) * _amplitude(config))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Turn x [batch, length, heads, head_dim]."""
        cos, sin = self.cos[:, :, None], self.sin[:, :, None]
        low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(x.dtype)


def frequency_divisors(config: ModelConfig) -> np.ndarray:
    """By how much the scaling slows each frequency: 1 for those that it keeps, `factor` for the slowest."""
    scaling, pairs = config.rope_scaling, config.head_dim // 2
    if scaling is None:
        return np.ones(pairs)
    if scaling.type == "divisors":
        return np.array(scaling.divisors)
    if scaling.type == "linear":
        return np.full(pairs, scaling.factor)

    if scaling.type == "llama3":
        turns = scaling.original_length * _plain_frequencies(config) / (2 * math.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    else:

        def pair_that_makes(turns: float) -> float:
            return pairs * math.log(scaling.original_length / (2 * math.pi * turns), config.rope_theta)

        first = max(math.floor(pair_that_makes(scaling.beta_fast)), 0)
        last = min(math.ceil(pair_that_makes(scaling.beta_slow)), config.head_dim - 1)
        kept = 1 - np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
    return 1 / (kept + (1 - kept) / scaling.factor)


def _plain_frequencies(config: ModelConfig) -> np.ndarray:
    return config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)


def _amplitude(config: ModelConfig) -> float:
    scaling = config.rope_scaling
    if scaling is None or scaling.type != "yarn":
        return 1.0
    return scaling.attention_factor or 1 + math.log(max(scaling.factor, 1)) / 10
