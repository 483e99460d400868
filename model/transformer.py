"""The transformer. Parameter paths are Hugging Face's: `layers_0/self_attn/q_proj/weight`."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.blocks import Block, SandwichBlock
from model.cache import KVCache
from model.config import ModelConfig
from model.layer_embeddings import LayerEmbeddings
from model.layers import RMSNorm, Spec
from model.lora import LoraConfig
from model.mixers import Blocks, Placement
from model.repetition import layer_calls
from model.vocabulary import Vocabulary
from pallas_ops import linear_cross_entropy, token_log_probs
from pallas_ops.dispatch import Kernels, quiet
from pallas_ops.weights import Weight

REMAT_LEVELS = ("none", "mlp", "full", "offload")  # of activation checkpointing, least to most


class Transformer(nn.Module):
    """A decoder over the collections `params` and, with an adapter, `lora`.

    Stored weights may have any float dtype: each is cast to `dtype` where it is used. Call the
    methods through Flax, as in `model.apply(variables, tokens, targets, mask, method="loss")`.
    Packed rows give `positions` and `segment_ids`, which are negative for padding.
    """

    config: ModelConfig
    dtype: DTypeLike = jnp.float32
    kernels: str = "auto"  # one of `Kernels`
    lora: LoraConfig | None = None
    remat: str = "none"  # one of REMAT_LEVELS; "full" saves only each layer's input
    # A float32 residual stream and logits, whose rounding is most of a log-probability's error.
    precise: bool = field(default=False, kw_only=True)
    fp8: bool = field(default=False, kw_only=True)  # for the layers' matmuls, in bfloat16 training

    def __post_init__(self) -> None:
        Kernels(self.kernels)
        if self.remat not in REMAT_LEVELS:
            raise ValueError(f"remat must be one of {REMAT_LEVELS}, not {self.remat!r}")
        super().__post_init__()

    def setup(self) -> None:
        config = self.config
        spec = Spec(config, self.dtype, Kernels(self.kernels), self.lora)
        block: Callable[..., Block] = SandwichBlock if config.family.sandwich else Block
        block = nn.remat(block) if self.remat == "full" else block
        self.embed_tokens = Vocabulary(spec, config.width, config.vocab_size)
        if config.layer_embedding_width:
            self.layer_embeddings = LayerEmbeddings(spec, config.layer_embedding_width)
            nn.share_scope(self, self.layer_embeddings)  # Its weights stand beside the embedding.
        inner = replace(spec, fp8=self.fp8)
        self.layers = [block(inner, config.mixer(i), self.remat) for i in range(config.layers)]
        self.norm = RMSNorm(inner)
        tied_to = self.embed_tokens if config.tied_embeddings else None
        self.lm_head = Vocabulary(spec, config.width, config.vocab_size, tied_to=tied_to)

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Float32 logits [batch, length, vocabulary]."""
        return self.logits(self.hidden(tokens, positions, segment_ids))

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """The final normed states."""
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        at = Placement.of(positions, self.config, segment_ids=segment_ids)
        return self._layers(tokens, at)[0]

    def head_operands(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, Weight]:
        """States and a matrix whose product is the logits before any cap, for the fused losses."""
        return self._head.operands(self.hidden(tokens, positions, segment_ids))

    def log_probs(
        self,
        tokens: jax.Array,
        targets: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        temperature: float = 1.0,
    ) -> jax.Array:
        """Each target's float32 log-probability, without ever holding all the logits."""
        hidden, head = self.head_operands(tokens, positions, segment_ids)
        hidden = (hidden.astype(jnp.float32) / temperature).astype(hidden.dtype)
        implementation = Kernels(self.kernels).implementation("loss")
        cap = self.config.logit_cap and self.config.logit_cap / temperature
        return token_log_probs(hidden, head, targets, cap=cap, implementation=implementation)

    def loss(
        self,
        tokens: jax.Array,
        targets: jax.Array,
        mask: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Minus the sum of `log_probs` where `mask` is set. Knowing the mask saves a matmul."""
        hidden, head = self.head_operands(tokens, positions, segment_ids)
        implementation = Kernels(self.kernels).implementation("loss")
        return linear_cross_entropy(
            hidden, head, targets, mask, cap=self.config.logit_cap, implementation=implementation
        )

    def prefill(
        self, tokens: jax.Array, lengths: jax.Array, cache: KVCache
    ) -> tuple[jax.Array, KVCache]:
        """Fill the cache from scratch with right-padded prompts. Returns the logits after each."""
        at = Placement.of(jnp.arange(tokens.shape[1])[None], self.config, prompt_lengths=lengths)
        hidden, states = self._layers(tokens, at, cache.layers)
        last = hidden[jnp.arange(len(tokens)), lengths - 1]
        return self.logits(last), KVCache(states, lengths)

    def decode(self, tokens: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
        """Append one token to each row. Returns the logits after it."""
        hidden, states = self.extend(tokens[:, None], cache.next_tokens(self.config), cache.layers)
        return self.logits(hidden[:, 0]), KVCache(states, cache.lengths + 1)

    def extend(
        self, tokens: jax.Array, blocks: Blocks, states: tuple[Any, ...]
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        """Add blocks of tokens to their sequences, whose states the mixers keep in pools.

        A block is one token, or a page of them. Returns the final normed states, and the pools.
        """
        positions = blocks.starts[:, None] + jnp.arange(tokens.shape[1])
        return self._layers(tokens, Placement.of(positions, self.config, blocks=blocks), states)

    def logits(self, hidden: jax.Array) -> jax.Array:
        logits = self._head(hidden, jnp.float32 if self.precise else None).astype(jnp.float32)
        cap = self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def initial_variables(self, key: jax.Array) -> dict[str, Any]:
        """Random float32 variables. Under `jax.jit`, only the collections in use are computed."""
        plain = self.clone(dtype=jnp.float32, kernels="xla", remat="none", fp8=False)
        with quiet():
            return dict(plain.init(key, jnp.zeros((1, 1), jnp.int32)))

    def _layers(
        self, tokens: jax.Array, at: Placement, before: tuple[Any, ...] | None = None
    ) -> tuple[jax.Array, Any]:
        x = self.embed_tokens.lookup(tokens)
        embeddings = self.layer_embeddings(tokens, x) if self.config.layer_embedding_width else []
        x = x.astype(jnp.float32 if self.precise else self.dtype)
        stream = None
        states = list(before or [None] * self.config.layers)
        lenders = self.config.lenders
        offloads = self.remat == "offload"
        calls = layer_calls(self.layers, x, offloads=offloads, in_fp8=self.fp8)
        for index, layer in enumerate(calls):
            if (offloads or self.remat == "full") and stream is not None:
                x, stream = x + stream, None  # Save one array a layer, not two.
            state = states[lenders.get(index, index)]  # A layer may read an earlier one's.
            x, stream, states[index] = layer(x, stream, at, state, *embeddings[index : index + 1])
        return self.norm(x, stream)[0], tuple(states)

    @property
    def _head(self) -> Vocabulary:
        is_tied = self.config.tied_embeddings and not (self.lora and self.lora.unties)
        return self.embed_tokens if is_tied else self.lm_head
