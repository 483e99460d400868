"""The layers that hold parameters. A matrix is [outputs, inputs], dense or packed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import ModelConfig
from model.lora import DROPOUT, RANKS, LoraConfig, initializer_of_a
from model.sharding import gathered
from pallas_ops import adapters, rms_norm, weights
from pallas_ops.dispatch import Kernels
from pallas_ops.fp8.norm import rms_norm_for_fp8
from pallas_ops.fused import Adapted

INIT_STD = 0.02


@dataclass(frozen=True)
class Spec:
    """What every layer needs to know."""

    config: ModelConfig
    dtype: DTypeLike
    kernels: Kernels
    lora: LoraConfig | None
    fp8: bool = False

    @property
    def output_std(self) -> float:
        """Writes to the residual stream start small, so that it does not grow with depth."""
        return INIT_STD / math.sqrt(2 * self.config.layers)


class Layer(nn.Module):
    """A module that knows the spec, and whose weights may be packed or in shards."""

    spec: Spec

    def stored(
        self,
        name: str,
        initializer: Callable[..., Any],
        *shape: int,
        collection: str = "params",
        dtype: DTypeLike | None = None,
    ) -> Any:
        """`self.param`, but gathered from its shards, and with no check of a dense shape."""
        variable = self.variable(
            collection, name, lambda: initializer(self.make_rng("params"), shape, jnp.float32)
        )
        if collection == "params" and self.is_saved:
            return self.variable("lora", name, lambda: variable.value).value
        return gathered(variable.value, dtype or self.spec.dtype)

    @property
    def is_saved(self) -> bool:
        """Whether the adapter holds its own copies of this layer's weights."""
        return self.spec.lora is not None and self.name in self.spec.lora.modules_to_save


class Linear(Layer):
    """A matrix, with a bias if asked, and a LoRA adapter if this layer's name is a target."""

    inputs: int
    outputs: int
    biased: bool = False
    init_std: float = INIT_STD

    def setup(self) -> None:
        zeros = nn.initializers.zeros
        self.weight = self.matrix()
        if self.biased:
            self.bias = self.stored("bias", zeros, self.outputs)
        if lora := self.adapter:
            init_a = initializer_of_a(self.name)
            self.a = self.stored("a", init_a, lora.rank, self.inputs, collection="lora")
            self.b = self.stored("b", zeros, self.outputs, lora.rank, collection="lora")

    def matrix(self) -> weights.Weight:
        normal = nn.initializers.normal(self.init_std)
        return self.stored("weight", normal, self.outputs, self.inputs)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return project(x, self, dtype=dtype)[0]

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Add what is left to y, the product of x and `adapted`."""
        if self.biased:
            y += self.bias.astype(y.dtype)
        if (lora := self.adapter) and self.keeps_adapter_apart:
            narrow = self.own(lora.narrow(x, self.a, self.dropout_keys))
            y = adapters.add_widened(y, narrow, self.b * lora.scale)
        return y

    @property
    def adapted(self) -> Adapted:
        if (lora := self.adapter) and not self.keeps_adapter_apart:
            return Adapted(self.weight, self.a, self.b, lora.scale)
        return Adapted.bare(self.weight)

    @property
    def keeps_adapter_apart(self) -> bool:
        """Dropout and a batch of several adapters each treat the rows differently."""
        return self.dropout_keys is not None or self.has_variable(RANKS, "mask")

    def own(self, narrow: jax.Array) -> jax.Array:
        """Where adapters share a batch, clear the ranks that are not each row's own."""
        mask: jax.Array | None = self.get_variable(RANKS, "mask")
        return narrow if mask is None else jnp.where(mask, narrow, 0)

    @property
    def dropout_keys(self) -> jax.Array | None:
        return self.get_variable(DROPOUT, "keys")

    @property
    def adapter(self) -> LoraConfig | None:
        lora = self.spec.lora
        return lora if lora and lora.adapts(self.name) else None


def project(x: jax.Array, *layers: Linear, dtype: DTypeLike | None = None) -> list[jax.Array]:
    """Apply layers that share an input. They may then share a kernel."""
    spec = layers[0].spec
    matrices = [layer.adapted for layer in layers]
    implementation = spec.kernels.implementation("matmul")
    products = adapters.matmuls(
        x, matrices, implementation=implementation, dtype=dtype, in_fp8=spec.fp8
    )
    inputs = weights.fan_out(x, len(layers))
    return [layer.finish(x, y) for layer, x, y in zip(layers, inputs, products, strict=True)]


class RMSNorm(Layer):
    has_gain: bool = True

    @nn.compact
    def __call__(
        self, x: jax.Array, residual: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Add x to the residual stream, and return the stream normed and as it is."""
        dim = x.shape[-1]
        gain = self.stored("weight", nn.initializers.ones, dim) if self.has_gain else jnp.ones(dim)
        options: dict[str, Any] = {
            "eps": self.spec.config.norm_eps,
            "implementation": self.spec.kernels.implementation("norm"),
        }
        if (x if residual is None else residual).dtype != self.spec.dtype:
            # The kernels take 16 bits only. XLA fuses a float32 stream's norm with its casts.
            stream = x if residual is None else x + residual
            normed = rms_norm(stream, gain, eps=options["eps"], implementation="xla")
            return normed.astype(self.spec.dtype), stream
        if self.spec.fp8 and x.ndim == 3:  # A head's norm meets no matmul.
            return rms_norm_for_fp8(x, gain, residual, **options)
        if residual is None:
            return rms_norm(x, gain, **options), x
        return rms_norm(x, gain, residual=residual, **options)
