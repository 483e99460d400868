"""The layers that hold parameters. A matrix is [outputs, inputs], as an array or a `QuantizedWeight`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import LoraConfig, ModelConfig
from model.sharding import gathered
from pallas_ops import rms_norm
from pallas_ops.precision import dense_matmul
from pallas_ops.quantized import is_packed, quantized_matmuls

INIT_STD = 0.02


@dataclass(frozen=True)
class Spec:
    """What every layer needs to know."""

    config: ModelConfig
    dtype: DTypeLike
    kernels: str
    lora: LoraConfig | None

    def implementation(self, op: str) -> str:
        """What to ask of an op. `triton` stands for the whole route of NVIDIA cards other than Hopper."""
        if self.kernels == "triton":
            return {"matmul": "triton", "attention": "portable"}.get(op, "xla")
        return self.kernels


class Linear(nn.Module):
    """A matrix, with a bias if asked, and a LoRA adapter if this layer's name is a target."""

    spec: Spec
    inputs: int
    outputs: int
    biased: bool = False
    init_std: float = INIT_STD

    def setup(self) -> None:
        self.weight = self._stored(
            "params", "weight", nn.initializers.normal(self.init_std), self.outputs, self.inputs
        )
        if self.biased:
            self.bias = self._stored("params", "bias", nn.initializers.zeros, self.outputs)
        if lora := self.adapter:
            as_peft = nn.initializers.variance_scaling(
                1 / 3, "fan_in", "uniform", in_axis=1, out_axis=0
            )
            self.a = self._stored("lora", "a", as_peft, lora.rank, self.inputs)
            self.b = self._stored("lora", "b", nn.initializers.zeros, self.outputs, lora.rank)

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self)[0]

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Add the bias and the adapter's part to y, the product of x and the matrix."""
        if self.biased:
            y += self.bias.astype(y.dtype)
        if lora := self.adapter:
            y += _widen(dense_matmul(x, self.a), self.b * lora.scale)
        return y

    def lookup(self, tokens: jax.Array) -> jax.Array:
        """The matrix's rows, as an embedding."""
        if is_packed(self.weight):
            return self.weight.take(tokens, self.spec.dtype)
        return self.weight[tokens].astype(self.spec.dtype)

    @property
    def adapter(self) -> LoraConfig | None:
        lora = self.spec.lora
        return lora if lora and self.name in lora.targets else None

    def _stored(
        self, collection: str, name: str, initializer: Callable[..., jax.Array], *shape: int
    ) -> Any:
        # `self.param` would hold a QuantizedWeight's packed arrays to the dense shape.
        stored = self.variable(
            collection, name, lambda: initializer(self.make_rng("params"), shape, jnp.float32)
        )
        return gathered(stored.value, self.spec.dtype)


def _widen(narrow: jax.Array, b: jax.Array) -> jax.Array:
    """`narrow @ b.T`. For a single token, in a form that XLA folds into the next kernel instead of launching one."""
    if narrow.size > b.shape[1]:
        return dense_matmul(narrow, b)
    # XLA gives a sum of 16 terms a kernel of its own, but not a sum of 17.
    narrow, b = (jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)]) for array in (narrow, b))
    return (narrow[..., None, :].astype(jnp.float32) * b).sum(axis=-1).astype(narrow.dtype)


def project(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Apply layers that share an input. When decoding, quantized ones then share a kernel."""
    packed = [layer.weight for layer in layers if is_packed(layer.weight)]
    implementation = layers[0].spec.implementation("matmul")
    products = iter(quantized_matmuls(x, packed, implementation=implementation) if packed else ())
    # The copies compile to nothing. They nest the sum for x's gradient so that XLA folds each add into a matmul.
    copies = list(itertools.accumulate(layers[1:], lambda x, _: x.copy(), initial=x))
    return [
        layer.finish(
            x, next(products) if is_packed(layer.weight) else dense_matmul(x, layer.weight)
        )
        for layer, x in zip(layers, copies, strict=True)
    ]


class RMSNorm(nn.Module):
    spec: Spec

    @nn.compact
    def __call__(
        self, x: jax.Array, residual: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Add x to the residual stream, and return the stream normed and as it is."""
        gain = self.param("weight", nn.initializers.ones, x.shape[-1])
        options: dict[str, Any] = {
            "eps": self.spec.config.norm_eps,
            "implementation": self.spec.implementation("norm"),
        }
        if residual is None:
            return rms_norm(x, gain, **options), x
        return rms_norm(x, gain, residual=residual, **options)
