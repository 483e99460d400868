"""Softmax attention, over all earlier tokens or over a sliding window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import AttentionConfig
from model.layers import Linear, RMSNorm, project
from model.mixers.mixer import Blocks, Mixer, Placement
from pallas_ops import QuantizedWeight, flash_attention
from pallas_ops.cache_attention import is_one_kernel, one_token, paged_attention
from pallas_ops.formulas import Interleaved, in_one_kernel, noted, reshaped
from pallas_ops.weights import packed_weights

MOST_UPCOMING_BYTES = 20 * 2**20


class KeysAndValues(NamedTuple):
    """Both are [pages, KV heads, slots, head_dim]. In a `KVCache` each row is one page."""

    keys: jax.Array
    values: jax.Array

    @property
    def slots(self) -> int:
        return self.keys.shape[2]

    def first(self, length: int) -> tuple[jax.Array, jax.Array]:
        """The k and v that `fill` stored."""
        return self.keys[:, :, :length].swapaxes(1, 2), self.values[:, :, :length].swapaxes(1, 2)

    def fill(self, k: jax.Array, v: jax.Array) -> "KeysAndValues":
        """Store k and v [batch, length, KV heads, head_dim] from the first slot on."""

        def store(slots: jax.Array, new: jax.Array) -> jax.Array:
            return slots.at[:, :, : new.shape[1]].set(new.swapaxes(1, 2))

        return KeysAndValues(store(self.keys, k), store(self.values, v))

    def write(
        self, k: jax.Array, v: jax.Array, pages: jax.Array, starts: jax.Array
    ) -> "KeysAndValues":
        """Store blocks that each lie within a page. Past a table's end is its last page."""
        _, kv_heads, size, dim = self.keys.shape
        page = pages[jnp.arange(len(pages)), jnp.minimum(starts // size, pages.shape[1] - 1)]
        slot = starts % size
        # Hidden or not, a NaN among the values would reach a page's next holder. In a key it fails
        # only the rows that see it.
        k, v = jnp.where(jnp.isfinite(v), k, jnp.nan), jnp.where(jnp.isfinite(v), v, 0)

        def store(pool: jax.Array, new: jax.Array) -> jax.Array:
            if len(new) == 1:  # XLA fuses this form with the work that makes `new`.
                corner = page[0], 0, slot[0], 0
                return jax.lax.dynamic_update_slice(pool, new.swapaxes(1, 2), corner)
            heads = page[:, None, None] * kv_heads + jnp.arange(kv_heads)
            rows = heads * size + slot[:, None, None] + jnp.arange(new.shape[1])[:, None]
            return pool.reshape(-1, dim).at[rows].set(new, unique_indices=True).reshape(pool.shape)

        return KeysAndValues(store(self.keys, k), store(self.values, v))


class Lent(NamedTuple):
    """What a lender hands on in a pass with no cache: [batch, length, KV heads, head_dim]."""

    k: jax.Array
    v: jax.Array


type State = KeysAndValues | Lent | None


class Attention(Mixer):
    """A layer that borrows is given its lender's state, even in training, and keeps none."""

    NAME = "self_attn"

    config: AttentionConfig

    def setup(self) -> None:
        spec, config = self.spec, self.config
        width = spec.config.width
        q_width = config.heads * config.head_dim
        kv_width = config.kv_heads * config.head_dim
        self.q_proj = Linear(spec, width, 2 * q_width if config.gated else q_width, config.bias)
        if not config.borrows:
            self.k_proj = Linear(spec, width, kv_width, config.bias)
        if not (config.borrows or config.keys_as_values):
            self.v_proj = Linear(spec, width, kv_width, config.bias)
        self.o_proj = Linear(spec, q_width, width, init_std=spec.output_std)
        if config.qk_norm:
            self.q_norm = RMSNorm(spec)
            self.k_norm = RMSNorm(spec)
        if config.v_norm:
            self.v_norm = RMSNorm(spec, has_gain=False)

    def __call__(self, x: jax.Array, at: Placement, cache: State) -> tuple[jax.Array, State]:
        config = self.config
        q, *own = in_one_kernel(project(x, *self._projections))
        q = reshaped(q, *x.shape[:2], config.heads, -1)
        own = [reshaped(one, *x.shape[:2], config.kv_heads, -1) for one in own]
        if config.gated:
            q, gate = jnp.split(q, 2, axis=-1)
        if config.qk_norm:
            q, _ = self.q_norm(q)
        if config.borrows:
            assert cache
            heads, cache = self._attend_to_lender(q, at, cache), None
        else:
            assert not isinstance(cache, Lent)
            k, v = own[0], own[-1]
            k = self.k_norm(k)[0] if config.qk_norm else k
            v = self.v_norm(v)[0] if config.v_norm else v
            heads, cache = self._attend(q, k, v, at, cache)
        if config.gated:
            heads = (heads * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(heads.dtype)
        return self.output(x, heads), cache

    def output(self, x: jax.Array, heads: jax.Array) -> jax.Array:
        """From the heads [batch, length, heads, head_dim] back to the width of the input x."""
        return self.o_proj(reshaped(heads, *x.shape[:2], -1))

    @staticmethod
    def empty_state(
        config: AttentionConfig, batch: int, capacity: int, dtype: DTypeLike
    ) -> KeysAndValues | None:
        if config.borrows:
            return None
        shape = batch, config.kv_heads, capacity, config.head_dim
        return KeysAndValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @property
    def _projections(self) -> tuple[Linear, ...]:
        if self.config.borrows:
            return (self.q_proj,)
        if self.config.keys_as_values:
            return self.q_proj, self.k_proj
        return self.q_proj, self.k_proj, self.v_proj

    @property
    def _upcoming(self) -> list[QuantizedWeight]:
        """Memory is idle during one stream's attention, so it fetches a matrix that fits the L2."""
        packed = packed_weights(self.o_proj.weight)
        return [weight for weight in packed if weight.nbytes <= MOST_UPCOMING_BYTES]

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, at: Placement, cache: KeysAndValues | None
    ) -> tuple[jax.Array, State]:
        window = self.config.window
        rotation = at.rotation_for(window)
        if cache and at.blocks:
            where = at.blocks.pages[window or 0], at.blocks.starts
            implementation = self.spec.kernels.implementation("cache")
            run = at.blocks.runs.length if at.blocks.runs else 1
            if is_one_kernel(
                q, cache.keys, where[0], run=run, window=window, implementation=implementation
            ):  # It does what the three lines after it do.
                token = one_token.Token.of(q, k, v, *rotation)
                heads, *pools = one_token.attend(
                    token, *cache, *where, self._upcoming, window=window
                )
                if isinstance(heads, Interleaved):
                    return noted(heads.rows(run).reshape(q.shape), heads), KeysAndValues(*pools)
                return heads[None, None], KeysAndValues(*pools)
            q, k = rotation(q), rotation(k)
            cache = cache.write(k, v, *where)
            return self._over_pages(q, cache, at.blocks), cache

        q, k = rotation(q), rotation(k)
        heads = self._within_rows(q, k, v, at)
        if cache is None and self.config.lends:
            return heads, Lent(k, v)
        return heads, cache and cache.fill(k, v)

    def _attend_to_lender(
        self, q: jax.Array, at: Placement, lent: KeysAndValues | Lent
    ) -> jax.Array:
        q = at.rotation_for(self.config.window)(q)
        if isinstance(lent, Lent):
            return self._within_rows(q, lent.k, lent.v, at)
        if at.blocks:
            return self._over_pages(q, lent, at.blocks)
        return self._within_rows(q, *lent.first(q.shape[1]), at)

    def _over_pages(self, q: jax.Array, cache: KeysAndValues, blocks: Blocks) -> jax.Array:
        window = self.config.window
        where = blocks.pages[window or 0], blocks.starts
        implementation = self.spec.kernels.implementation("cache")
        return paged_attention(q, *cache, *where, window=window, implementation=implementation)

    def _within_rows(self, q: jax.Array, k: jax.Array, v: jax.Array, at: Placement) -> jax.Array:
        return flash_attention(
            q,
            k,
            v,
            causal=True,
            window=self.config.window,
            segment_ids=at.segment_ids,
            implementation=self.spec.kernels.implementation("attention"),
        )
