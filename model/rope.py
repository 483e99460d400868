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
        # The barrier keeps XLA from working the table out again inside every layer.
        return jax.lax.optimization_barrier(
            cls(*(wave(angles) * _amplitude(config) for wave in (jnp.cos, jnp.sin)))
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        """Turn x [batch, length, heads, head_dim]."""
        halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
        cos, sin = (
            self.cos[:, :, None, None],
            self.sin[:, :, None, None] * np.array([[-1], [1]], np.float32),
        )
        return (halves * cos + jnp.flip(halves, axis=-2) * sin).reshape(x.shape).astype(x.dtype)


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
            return pairs * math.log(
                scaling.original_length / (2 * math.pi * turns), config.rope_theta
            )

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
