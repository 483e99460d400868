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

    def fill(self, k: jax.Array, v: jax.Array) -> "LayerCache":
        """Store k and v [batch, length, KV heads, head_dim] from the first slot on."""
        pairs = zip(self, (k, v), strict=True)
        return LayerCache(
            *(slots.at[:, :, : new.shape[1]].set(new.swapaxes(1, 2)) for slots, new in pairs)
        )

    def append(self, k: jax.Array, v: jax.Array, positions: jax.Array) -> "LayerCache":
        """Store k and v [batch, 1, KV heads, head_dim], each row at its position."""

        def store(slots: jax.Array, new: jax.Array) -> jax.Array:
            if len(slots) == 1:  # XLA fuses this form with the work that makes `new`.
                return jax.lax.dynamic_update_slice_in_dim(
                    slots, new.swapaxes(1, 2), positions[0], axis=2
                )
            return slots.at[jnp.arange(len(slots)), :, positions].set(
                new[:, 0], unique_indices=True
            )

        return LayerCache(store(self.keys, k), store(self.values, v))


class KVCache(NamedTuple):
    """JAX clamps a write past the end without a word, so the caller keeps `lengths` under the capacity."""

    layers: tuple[LayerCache, ...]
    lengths: jax.Array  # [batch], the filled slots of each row

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int, dtype: DTypeLike) -> "KVCache":
        shape = (batch, config.kv_heads, capacity, config.head_dim)
        layers = tuple(
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(config.layers)
        )
        return cls(layers, jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]
