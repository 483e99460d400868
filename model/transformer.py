"""The transformer. Parameter paths follow Hugging Face's names: `layers_0/self_attn/q_proj/weight`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.cache import KVCache, LayerCache
from model.config import LoraConfig, ModelConfig
from model.layers import INIT_STD, Linear, RMSNorm, Spec, project
from model.repetition import traced_once
from model.rope import Rotation
from pallas_ops import cache_attention, flash_attention, linear_cross_entropy
from pallas_ops.dispatch import quiet

REMAT_LEVELS = (
    "none",
    "mlp",
    "full",
)  # what the backward pass computes again, from the least to the most


class Placement(NamedTuple):
    """Where the tokens of one pass stand."""

    rotation: Rotation
    segment_ids: jax.Array | None = None
    past: jax.Array | None = (
        None  # [batch] tokens already in the cache; None when the rows start afresh
    )


def _output_std(config: ModelConfig) -> float:
    """Layers that write to the residual stream start smaller, so that its size does not grow with depth."""
    return INIT_STD / math.sqrt(2 * config.layers)


class Attention(nn.Module):
    spec: Spec

    @nn.compact
    def __call__(
        self, x: jax.Array, at: Placement, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        spec, config = self.spec, self.spec.config
        heads = {"q_proj": config.heads, "k_proj": config.kv_heads, "v_proj": config.kv_heads}
        qkv = [
            Linear(spec, config.width, n * config.head_dim, config.qkv_bias, name=name)
            for name, n in heads.items()
        ]
        q, k, v = (
            projected.reshape(*x.shape[:2], -1, config.head_dim) for projected in project(x, *qkv)
        )
        if config.qk_norm:
            q, _ = RMSNorm(spec, name="q_norm")(q)
            k, _ = RMSNorm(spec, name="k_norm")(k)
        q, k = at.rotation(q), at.rotation(k)

        if cache and at.past is not None:
            cache = cache.append(k, v, at.past)
            mixed = cache_attention(
                q[:, 0], *cache, at.past + 1, implementation=spec.implementation("cache")
            )
        else:
            cache = cache.fill(k, v) if cache else None
            mixed = flash_attention(
                q,
                k,
                v,
                causal=True,
                segment_ids=at.segment_ids,
                implementation=spec.implementation("attention"),
            )
        o_proj = Linear(
            spec,
            config.heads * config.head_dim,
            config.width,
            init_std=_output_std(config),
            name="o_proj",
        )
        return o_proj(mixed.reshape(*x.shape[:2], -1)), cache


class SwiGLU(nn.Module):
    spec: Spec

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, config = self.spec, self.spec.config
        gate, up = project(
            x,
            *(
                Linear(spec, config.width, config.ffn_width, name=n)
                for n in ("gate_proj", "up_proj")
            ),
        )
        down_proj = Linear(
            spec, config.ffn_width, config.width, init_std=_output_std(config), name="down_proj"
        )
        # The backward pass reads gate and up anyway, so their product is cheaper to make again than to keep.
        return nn.remat(lambda layer, gate, up: layer(swiglu(gate, up)))(down_proj, gate, up)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


class Block(nn.Module):
    """Takes and returns its output apart from the residual stream, since the next norm fuses that add."""

    spec: Spec
    remat_mlp: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, stream: jax.Array | None, at: Placement, cache: LayerCache | None
    ) -> tuple[jax.Array, jax.Array, LayerCache | None]:
        x, stream = RMSNorm(self.spec, name="input_layernorm")(x, stream)
        x, cache = Attention(self.spec, name="self_attn")(x, at, cache)
        x, stream = RMSNorm(self.spec, name="post_attention_layernorm")(x, stream)
        mlp: Callable[..., SwiGLU] = nn.remat(SwiGLU) if self.remat_mlp else SwiGLU
        return mlp(self.spec, name="mlp")(x), stream, cache


class Transformer(nn.Module):
    """A decoder over the collections `params` and, with an adapter, `lora`.

    Stored weights may have any float dtype: each is cast to `dtype` where it is used. Call the methods through
    Flax, as in `model.apply(variables, tokens, targets, mask, method="loss")`.
    """

    config: ModelConfig
    dtype: DTypeLike = jnp.float32
    kernels: str = "auto"
    lora: LoraConfig | None = None
    remat: str = "none"  # one of REMAT_LEVELS; "full" saves only each layer's input

    def setup(self) -> None:
        if self.remat not in REMAT_LEVELS:
            raise ValueError(f"remat must be one of {REMAT_LEVELS}, not {self.remat!r}")
        config, spec = self.config, Spec(self.config, self.dtype, self.kernels, self.lora)
        block: Callable[..., Block] = nn.remat(Block) if self.remat == "full" else Block
        self.embed_tokens = Linear(spec, config.width, config.vocab_size)
        self.layers = [block(spec, remat_mlp=self.remat == "mlp") for _ in range(config.layers)]
        self.norm = RMSNorm(spec)
        if not config.tied_embeddings:
            self.lm_head = Linear(spec, config.width, config.vocab_size)

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Float32 logits [batch, length, vocabulary]."""
        return self._logits(self.hidden(tokens, positions, segment_ids))

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """The final normed states. Packed rows give `segment_ids` (negative for padding) and `positions`."""
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        return self._layers(tokens, Placement(Rotation.at(positions, self.config), segment_ids))[0]

    def loss(
        self,
        tokens: jax.Array,
        targets: jax.Array,
        mask: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """The cross-entropy of `targets`, summed, not averaged, over the positions where `mask` is set."""
        hidden = self.hidden(tokens, positions, segment_ids)
        head = self._head
        return linear_cross_entropy(
            hidden, head.weight, targets, mask, implementation=head.spec.implementation("loss")
        )

    def prefill(
        self, tokens: jax.Array, lengths: jax.Array, cache: KVCache
    ) -> tuple[jax.Array, KVCache]:
        """Start the cache afresh with prompts padded on the right. Returns the logits after each prompt."""
        at = Placement(Rotation.at(jnp.arange(tokens.shape[1])[None], self.config))
        hidden, layers = self._layers(tokens, at, cache)
        return self._logits(hidden[jnp.arange(len(tokens)), lengths - 1]), KVCache(layers, lengths)

    def decode(self, tokens: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
        """Append one token to each row. Returns the logits after it."""
        at = Placement(Rotation.at(cache.lengths[:, None], self.config), past=cache.lengths)
        hidden, layers = self._layers(tokens[:, None], at, cache)
        return self._logits(hidden[:, 0]), KVCache(layers, cache.lengths + 1)

    def initial_variables(self, key: jax.Array) -> dict[str, Any]:
        """Random float32 variables. Under `jax.jit` only the collections that are used get computed."""
        plain = self.clone(dtype=jnp.float32, kernels="xla", remat="none")
        with quiet():
            return dict(plain.init(key, jnp.zeros((1, 1), jnp.int32)))

    def _layers(
        self, tokens: jax.Array, at: Placement, cache: KVCache | None = None
    ) -> tuple[jax.Array, Any]:
        x, stream, caches = self.embed_tokens.lookup(tokens), None, []
        for index, layer in enumerate(traced_once(self.layers, x)):
            if self.remat == "full" and stream is not None:
                x, stream = x + stream, None  # Save one array a layer, not two.
            x, stream, written = layer(x, stream, at, cache.layers[index] if cache else None)
            caches.append(written)
        return self.norm(x, stream)[0], tuple(caches)

    def _logits(self, hidden: jax.Array) -> jax.Array:
        return self._head(hidden).astype(jnp.float32)

    @property
    def _head(self) -> Linear:
        return self.embed_tokens if self.config.tied_embeddings else self.lm_head
