"""The layers that hold parameters. A matrix is [outputs, inputs], dense or packed."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import ModelConfig
from model.lora import INIT_A, LoraConfig
from model.sharding import gathered
from pallas_ops import rms_norm, weights
from pallas_ops.dispatch import Kernels

INIT_STD = 0.02


@dataclass(frozen=True)
class Spec:
    """What every layer needs to know."""

    config: ModelConfig
    dtype: DTypeLike
    kernels: Kernels
    lora: LoraConfig | None

    @property
    def output_std(self) -> float:
        """Writes to the residual stream start small, so that it does not grow with depth."""
        return INIT_STD / math.sqrt(2 * self.config.layers)


class Layer(nn.Module):
    """A module that knows the spec, and whose weights may be packed or in shards."""

    spec: Spec

    def stored(
        self, name: str, initializer: Callable[..., Any], *shape: int, collection: str = "params"
    ) -> Any:
        """`self.param`, but gathered from its shards, and with no check of a dense shape."""
        variable = self.variable(
            collection, name, lambda: initializer(self.make_rng("params"), shape, jnp.float32)
        )
        return gathered(variable.value, self.spec.dtype)


class Linear(Layer):
    """A matrix, with a bias if asked, and a LoRA adapter if this layer's name is a target."""

    inputs: int
    outputs: int
    biased: bool = False
    init_std: float = INIT_STD

    def setup(self) -> None:
        normal = nn.initializers.normal(self.init_std)
        zeros = nn.initializers.zeros
        self.weight = self.stored("weight", normal, self.outputs, self.inputs)
        if self.biased:
            self.bias = self.stored("bias", zeros, self.outputs)
        if lora := self.adapter:
            self.a = self.stored("a", INIT_A, lora.rank, self.inputs, collection="lora")
            self.b = self.stored("b", zeros, self.outputs, lora.rank, collection="lora")

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self)[0]

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Add the bias and the adapter's part to y, the product of x and the matrix."""
        if self.biased:
            y += self.bias.astype(y.dtype)
        if lora := self.adapter:
            y += lora.update(x, self.a, self.b)
        return y

    def lookup(self, tokens: jax.Array) -> jax.Array:
        """The matrix's rows, as an embedding."""
        return weights.take(self.weight, tokens, self.spec.dtype)

    @property
    def adapter(self) -> LoraConfig | None:
        lora = self.spec.lora
        return lora if lora and self.name in lora.targets else None


def project(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Apply layers that share an input. When decoding, packed ones then share a kernel."""
    implementation = layers[0].spec.kernels.implementation("matmul")
    matrices = [layer.weight for layer in layers]
    products = weights.matmuls(x, matrices, implementation=implementation)
    inputs = list(itertools.accumulate(layers[1:], lambda x, _: x.copy(), initial=x))
    return [layer.finish(x, y) for layer, x, y in zip(layers, inputs, products, strict=True)]


class RMSNorm(Layer):
    @nn.compact
    def __call__(
        self, x: jax.Array, residual: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Add x to the residual stream, and return the stream normed and as it is."""
        gain = self.param("weight", nn.initializers.ones, x.shape[-1])
        options: dict[str, Any] = {
            "eps": self.spec.config.norm_eps,
            "implementation": self.spec.kernels.implementation("norm"),
        }
        if residual is None:
            return rms_norm(x, gain, **options), x
        return rms_norm(x, gain, residual=residual, **options)
