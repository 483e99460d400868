"""The keys and values that generation keeps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import ModelConfig


class LayerCache(NamedTuple):
    """Both are [batch, KV heads, capacity, head_dim]. A token's slot is its position."""

    keys: jax.Array
    values: jax.Array

    def write(self, k: jax.Array, v: jax.Array, starts: jax.Array) -> "LayerCache":
        """Store k and v [batch, length, KV heads, head_dim], each row from its slot in `starts`."""

        @jax.vmap
        def store(slots: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(slots, new.swapaxes(0, 1), start, axis=1)

        return LayerCache(store(self.keys, k, starts), store(self.values, v, starts))


class KVCache(NamedTuple):
    """JAX clamps a write past the end without a word, so the caller keeps `lengths` under the capacity."""

    layers: tuple[LayerCache, ...]
    lengths: jax.Array  # [batch], the filled slots of each row

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int, dtype: DTypeLike) -> "KVCache":
        shape = (batch, config.kv_heads, capacity, config.head_dim)
        layers = tuple(LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers))
        return cls(layers, jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]
