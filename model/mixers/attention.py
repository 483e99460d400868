"""Softmax attention, over all earlier tokens or over a sliding window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import AttentionConfig
from model.layers import Linear, RMSNorm, project
from model.mixers.mixer import Mixer, Placement
from pallas_ops import cache_attention, flash_attention


class KeysAndValues(NamedTuple):
    """Both are [batch, KV heads, slots, head_dim].

    A token's slot is its position. A window has only its own size, and goes round as a ring.
    """

    keys: jax.Array
    values: jax.Array

    @property
    def slots(self) -> int:
        return self.keys.shape[2]

    def fill(self, k: jax.Array, v: jax.Array) -> "KeysAndValues":
        """Store k and v [batch, length, KV heads, head_dim] from the first slot on."""

        def store(slots: jax.Array, new: jax.Array) -> jax.Array:
            return slots.at[:, :, : new.shape[1]].set(new.swapaxes(1, 2))

        return KeysAndValues(store(self.keys, k), store(self.values, v))

    def append(self, k: jax.Array, v: jax.Array, slot: jax.Array) -> "KeysAndValues":
        """Store k and v [batch, 1, KV heads, head_dim], each row in its slot."""

        def store(slots: jax.Array, new: jax.Array) -> jax.Array:
            if len(slots) == 1:  # XLA fuses this form with the work that makes `new`.
                return jax.lax.dynamic_update_slice_in_dim(slots, new.swapaxes(1, 2), slot[0], 2)
            return slots.at[jnp.arange(len(slots)), :, slot].set(new[:, 0], unique_indices=True)

        return KeysAndValues(store(self.keys, k), store(self.values, v))


class Attention(Mixer):
    NAME = "self_attn"

    config: AttentionConfig

    def setup(self) -> None:
        spec, config = self.spec, self.config
        width = spec.config.width
        q_width = config.heads * config.head_dim
        kv_width = config.kv_heads * config.head_dim
        self.q_proj = Linear(spec, width, 2 * q_width if config.gated else q_width, config.bias)
        self.k_proj = Linear(spec, width, kv_width, config.bias)
        self.v_proj = Linear(spec, width, kv_width, config.bias)
        self.o_proj = Linear(spec, q_width, width, init_std=spec.output_std)
        if config.qk_norm:
            self.q_norm = RMSNorm(spec)
            self.k_norm = RMSNorm(spec)

    def __call__(
        self, x: jax.Array, at: Placement, cache: KeysAndValues | None
    ) -> tuple[jax.Array, KeysAndValues | None]:
        config = self.config
        q, k, v = project(x, self.q_proj, self.k_proj, self.v_proj)
        q = q.reshape(*x.shape[:2], config.heads, -1)
        k = k.reshape(*x.shape[:2], config.kv_heads, -1)
        v = v.reshape(k.shape)
        if config.gated:
            q, gate = jnp.split(q, 2, axis=-1)
        if config.qk_norm:
            q, _ = self.q_norm(q)
            k, _ = self.k_norm(k)
        heads, cache = self._attend(at.rotation(q), at.rotation(k), v, at, cache)
        if config.gated:
            heads = (heads * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(heads.dtype)
        return self.output(x, heads), cache

    def output(self, x: jax.Array, heads: jax.Array) -> jax.Array:
        """From the heads [batch, length, heads, head_dim] back to the width of the input x."""
        return self.o_proj(heads.reshape(*x.shape[:2], -1))

    @staticmethod
    def empty_state(
        config: AttentionConfig, batch: int, capacity: int, dtype: DTypeLike
    ) -> KeysAndValues:
        shape = batch, config.kv_heads, min(capacity, config.window or capacity), config.head_dim
        return KeysAndValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, at: Placement, cache: KeysAndValues | None
    ) -> tuple[jax.Array, KeysAndValues | None]:
        window = self.config.window
        kernels = self.spec.kernels
        if cache and at.cached_lengths is not None:
            slot = at.cached_lengths % window if window else at.cached_lengths
            cache = cache.append(k, v, slot)
            heads = cache_attention(  # It takes a length past the slots to mean all of them.
                q[:, 0],
                *cache,
                at.cached_lengths + 1,
                implementation=kernels.implementation("cache"),
            )
            return heads[:, None], cache

        if cache and at.prompt_lengths is not None:
            is_cut = cache.slots == window and k.shape[1] > cache.slots
            kept = [_ring(new, at.prompt_lengths, cache.slots) if is_cut else new for new in (k, v)]
            cache = cache.fill(*kept)
        heads = flash_attention(
            q,
            k,
            v,
            causal=True,
            window=window,
            segment_ids=at.segment_ids,
            implementation=kernels.implementation("attention"),
        )
        return heads, cache


def _ring(new: jax.Array, lengths: jax.Array, slots: int) -> jax.Array:
    """For each slot of a ring, the last of a row's first `lengths` tokens that falls in it."""
    last = lengths[:, None] - 1
    positions = last - (last - jnp.arange(slots)) % slots
    return new[jnp.arange(len(new))[:, None], jnp.maximum(positions, 0)]
