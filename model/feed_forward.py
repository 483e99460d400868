"""The part of a layer that works on each token alone."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from model.config import ModelConfig
from model.layers import Layer, Linear, project
from model.watching import is_watched
from pallas_ops import fp8, fused
from pallas_ops.formulas import elementwise, is_one_vector
from pallas_ops.fused import Gating

SAVE_FP8 = jax.checkpoint_policies.save_only_these_names(fp8.SAVED)


class GatedMLP(Layer):
    ffn_width: int | None = None  # if not the config's

    def setup(self) -> None:
        spec, width = self.spec, self.spec.config.width
        ffn_width = self.ffn_width or spec.config.ffn_width
        self.gate_proj = Linear(spec, width, ffn_width)
        self.up_proj = Linear(spec, width, ffn_width)
        self.down_proj = Linear(spec, ffn_width, width, init_std=spec.output_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Where there is an op for it, the gate is computed inside the matmuls or their casts."""
        gated, down = gating(self.spec.config), self.down_proj
        layers = self.gate_proj, self.up_proj, down
        implementation = self.spec.kernels.implementation("fused")
        if not self.spec.fp8 and all(map(_is_only_a_matrix, layers)):
            matrices = [layer.adapted for layer in layers]
            if all(fused.takes(x, matrix, implementation) for matrix in matrices):
                return fused.gated_mlp(gated, x, *matrices)
        gate, up = project(x, self.gate_proj, self.up_proj)
        if self.spec.fp8 and _is_only_a_matrix(down) and fp8.is_wide(down.weight):
            return fp8.gated_matmul(gated, gate, up, down.adapted, implementation=implementation)
        # A remat would keep weights from being drawn op by op, and hide one token's formulas.
        if self.is_initializing() or is_one_vector(x):
            return down(gated(gate, up))
        # The backward pass reads gate and up anyway, so it recomputes their product.
        finish = nn.remat(lambda down, gate, up: down(gated(gate, up)), policy=SAVE_FP8)
        return finish(down, gate, up)


def _is_only_a_matrix(layer: Linear) -> bool:
    """Whether an op may take its matrix and adapter, and never call it."""
    return not (layer.biased or layer.keeps_adapter_apart or is_watched(layer))


def gating(config: ModelConfig) -> Gating:
    return {"silu": swiglu, "gelu": geglu}[config.family.activation]


@elementwise
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


@elementwise
def geglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """GELU's tanh form. As a sigmoid it is the same, and loses nothing far below zero."""
    x = gate.astype(jnp.float32)
    share = nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return (x * share * up).astype(up.dtype)
