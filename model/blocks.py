"""A layer of the transformer: a mixer and a feed-forward part, with their norms."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from model.config import ExpertsConfig, MixerConfig
from model.experts import SCALED_ROUTER, Experts, MixtureOfExperts, ScaledRouter
from model.feed_forward import GatedMLP, gating
from model.layers import Layer, Linear, RMSNorm
from model.lora import EXPERTS
from model.mixers import MODULES, Placement
from model.offloading import MIXED
from model.pieces import in_pieces
from pallas_ops.dispatch import Kernels
from pallas_ops.formulas import is_one_vector


class Block(Layer):
    """Its output stays apart from the residual stream, because the next norm fuses that add."""

    mixer: MixerConfig
    remat: str = "none"

    @nn.compact
    def __call__(
        self, x: jax.Array, stream: jax.Array | None, at: Placement, state: Any
    ) -> tuple[jax.Array, jax.Array | None, Any]:
        x, stream = RMSNorm(self.spec, name="input_layernorm")(x, stream)
        x, state = self.mix(x, at, state)
        x, stream = RMSNorm(self.spec, name="post_attention_layernorm")(x, stream)
        return self.feed_forward(x), stream, state

    @nn.nowrap
    def mix(self, x: jax.Array, at: Placement, state: Any) -> tuple[jax.Array, Any]:
        mixer = MODULES[type(self.mixer)]
        x, state = mixer(self.spec, self.mixer, name=mixer.NAME)(x, at, state)
        return (checkpoint_name(x, MIXED) if self.remat == "offload" else x), state

    @nn.nowrap
    def feed_forward(self, x: jax.Array) -> jax.Array:
        config = self.spec.config
        if config.experts and not config.family.experts_beside_mlp:
            return self.checkpointed(MixtureOfExperts)(self.spec, name="mlp")(x)
        mlp = self.checkpointed(GatedMLP)(self.spec, config.mlp_width(self.mixer), name="mlp")
        return in_pieces(mlp, x) if self.remat == "offload" else mlp(x)

    @nn.nowrap
    def checkpointed(self, part: type[Layer]) -> Callable[..., Layer]:
        return nn.remat(part) if self.remat == "mlp" else part


class SandwichBlock(Block):
    """Gemma's: each part has a norm after it too. Its output is the whole residual stream."""

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        stream: jax.Array | None,
        at: Placement,
        state: Any,
        embedding: jax.Array | None = None,
    ) -> tuple[jax.Array, None, Any]:
        config = self.spec.config
        x, stream = RMSNorm(self.spec, name="input_layernorm")(x, stream)
        x, state = self.mix(x, at, state)
        stream += self.normed(x, "post_attention_layernorm")

        x, _ = RMSNorm(self.spec, name="pre_feedforward_layernorm")(stream)
        x = self.feed_forward(x)
        if config.experts and config.family.experts_beside_mlp:
            x = self.normed(x, "post_feedforward_layernorm_1") + self.routed(stream, config.experts)
        stream += self.normed(x, "post_feedforward_layernorm")

        if embedding is not None:
            stream += self.from_embedding(stream, embedding)
        if config.family.layer_scalar:  # As in transformers, it does not train.
            scalar = jax.lax.stop_gradient(self.param("layer_scalar", nn.initializers.ones, 1))
            stream = (stream * scalar.astype(jnp.float32)).astype(stream.dtype)
        return stream, None, state

    @nn.nowrap
    def normed(self, x: jax.Array, name: str) -> jax.Array:
        """A part's output. One token's norm is left to XLA, which can fuse it with the add."""
        kernels = Kernels("xla") if is_one_vector(x) else self.spec.kernels
        return RMSNorm(dataclasses.replace(self.spec, kernels=kernels), name=name)(x)[0]

    @nn.nowrap
    def routed(self, stream: jax.Array, config: ExpertsConfig) -> jax.Array:
        chosen, shares = ScaledRouter(self.spec, config, name=SCALED_ROUTER)(stream)
        x, _ = RMSNorm(self.spec, name="pre_feedforward_layernorm_2")(stream)
        x = self.checkpointed(Experts)(self.spec, config, name=EXPERTS)(x, chosen, shares)
        return self.normed(x, "post_feedforward_layernorm_2")

    @nn.nowrap
    def from_embedding(self, stream: jax.Array, embedding: jax.Array) -> jax.Array:
        """A narrow gated MLP, in which the layer's own embedding takes the place of `up_proj`."""
        spec, width, dim = self.spec, stream.shape[-1], embedding.shape[-1]
        gate = Linear(spec, width, dim, name="per_layer_input_gate")(stream.astype(spec.dtype))
        down = Linear(spec, dim, width, name="per_layer_projection")
        return self.normed(down(gating(spec.config)(gate, embedding)), "post_per_layer_input_norm")
