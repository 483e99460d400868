"""A mixture of experts: a router sends each token through a few of many small MLPs."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from model.config import ExpertsConfig
from model.families.layout import SHARED_GATE
from model.feed_forward import GatedMLP, Gating, gating
from model.layers import INIT_STD, Layer
from model.lora import DROPOUT, EXPERTS, RANKS, initializer_of_a
from pallas_ops import Groups, grouped_matmul
from pallas_ops.grouped.top_k import top_k
from pallas_ops.norm.reference import rms_norm
from pallas_ops.precision import as_matrix, float32_matmul
from pallas_ops.weights import Weight

# transformers' names for the two kinds. A router's matrix is float32 wherever it is.
ROUTER, SCALED_ROUTER = "gate", "router"
ROUTING = "routing"  # Each router leaves its `Routing` in this collection, if it is mutable.


class Routing(NamedTuple):
    logits: jax.Array  # float32 [batch, length, experts]
    chosen: jax.Array  # [batch, length, active]


class MixtureOfExperts(Layer):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.spec.config.experts
        assert config
        chosen, shares = Router(self.spec, config, name=ROUTER)(x)
        y = Experts(self.spec, config, name=EXPERTS)(x, chosen, shares)
        if config.shared_width is None:
            return y
        shared = GatedMLP(self.spec, config.shared_width, name="shared_expert")(x)
        gate = self.param(SHARED_GATE, nn.initializers.normal(INIT_STD), x.shape[-1:])
        if self.spec.lora and SHARED_GATE in self.spec.lora.modules_to_save:
            gate = self.variable("lora", SHARED_GATE, jnp.asarray, gate).value
        share = jax.nn.sigmoid((x.astype(jnp.float32) * gate).sum(axis=-1, keepdims=True))
        return (y + share * shared).astype(x.dtype)


class Router(Layer):
    config: ExpertsConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, and their shares of its output, as [tokens, active]."""
        normal = nn.initializers.normal(INIT_STD)
        weight = self.stored("weight", normal, self.config.count, x.shape[-1], dtype=jnp.float32)
        logits = float32_matmul(as_matrix(x), weight.astype(jnp.float32))
        implementation = self.spec.kernels.implementation("experts")
        top, chosen = top_k(logits, self.config.active, implementation=implementation)
        if not self.is_initializing():
            by_row = (array.reshape(*x.shape[:2], -1) for array in (logits, chosen))
            self.sow(ROUTING, "choices", Routing(*by_row))
        if self.config.normalized:
            return chosen, jax.nn.softmax(top)
        return chosen, jnp.exp(top - jax.nn.logsumexp(logits, axis=-1, keepdims=True))


class ScaledRouter(Layer):
    """A router that norms the residual stream for itself, and has a scale for each expert."""

    config: ExpertsConfig

    @nn.compact
    def __call__(self, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        width = stream.shape[-1]
        gain = self.stored("scale", nn.initializers.ones, width)
        scales = self.stored("per_expert_scale", nn.initializers.ones, self.config.count)
        x = rms_norm(stream.astype(jnp.float32), gain * width**-0.5, self.spec.config.norm_eps)
        chosen, shares = Router(self.spec, self.config, name="proj")(x)
        return chosen, shares * scales[chosen]


class Experts(Layer):
    config: ExpertsConfig

    def setup(self) -> None:
        spec, count = self.spec, self.config.count
        width, ffn_width = spec.config.width, spec.config.ffn_width
        self.gate_proj = Stack(spec, count, width, ffn_width)
        self.up_proj = Stack(spec, count, width, ffn_width)
        self.down_proj = Stack(spec, count, ffn_width, width, spec.output_std)

    def __call__(self, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
        groups = Groups.of(chosen, self.config.count)
        implementation = self.spec.kernels.implementation("experts")
        rows = groups.dispatch(as_matrix(x), implementation=implementation)
        gate, up = self.gate_proj.multiply(rows, groups), self.up_proj.multiply(rows, groups)
        # Weighted here, where rows are narrow, and the shares' gradient needs no expert's output.
        shares = groups.dispatch(shares.reshape(-1, 1))
        hidden = _weighted(gating(self.spec.config), gate, up, shares)
        y = self.down_proj.multiply(hidden, groups)
        return groups.combine(y, implementation=implementation).reshape(x.shape)


class Stack(Layer):
    """A matrix for each expert, and an adapter for each if the experts are a target."""

    count: int
    inputs: int
    outputs: int
    init_std: float = INIT_STD

    def setup(self) -> None:
        normal = nn.initializers.normal(self.init_std)
        self.weight = self.stored("weight", normal, self.count, self.outputs, self.inputs)
        if (lora := self.spec.lora) and lora.adapts(EXPERTS):
            a = initializer_of_a(EXPERTS), self.count, lora.rank, self.inputs
            b = nn.initializers.zeros, self.count, self.outputs, lora.rank
            self.a = self.stored("a", *a, collection="lora")
            self.b = self.stored("b", *b, collection="lora")

    @property
    def is_saved(self) -> bool:
        """In `modules_to_save`, a projection's name means the shared expert's."""
        return False

    def multiply(self, rows: jax.Array, groups: Groups) -> jax.Array:
        def times(rows: jax.Array, weight: Weight) -> jax.Array:
            implementation = self.spec.kernels.implementation("experts")
            return grouped_matmul(rows, weight, groups, implementation=implementation)

        y = times(rows, self.weight)
        if not ((lora := self.spec.lora) and lora.adapts(EXPERTS)):
            return y
        if self.has_variable(DROPOUT, "keys"):
            raise ValueError(f"LoRA dropout is not supported with the target {EXPERTS}")
        narrow = times(rows, self.a)
        mask: jax.Array | None = self.get_variable(RANKS, "mask")
        if mask is not None:  # as in `Linear.own`
            by_token = jnp.repeat(mask[:, 0], len(groups.rows) // len(mask), axis=0)
            narrow = jnp.where(groups.dispatch(by_token), narrow, 0)
        return y + times(narrow, self.b * lora.scale)


def is_in_router(path: jax.tree_util.KeyPath) -> bool:
    return any(jax.tree_util.DictKey(name) in path for name in (ROUTER, SCALED_ROUTER))


@functools.partial(jax.checkpoint, static_argnums=0)  # The backward pass reads gate and up anyway.
def _weighted(gated: Gating, gate: jax.Array, up: jax.Array, shares: jax.Array) -> jax.Array:
    return gated(gate, up * shares).astype(up.dtype)
