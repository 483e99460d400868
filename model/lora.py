"""Low-rank adapters."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from pallas_ops.precision import dense_matmul

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
INIT_A = nn.initializers.variance_scaling(
    1 / 3, "fan_in", "uniform", in_axis=1, out_axis=0
)  # peft's


@dataclass(frozen=True)
class LoraConfig:
    """Each targeted layer computes `W x + alpha / rank * B A x`."""

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] = LORA_TARGETS

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ValueError(f"the LoRA rank must be positive, not {self.rank}")
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"the LoRA alpha must be positive and finite, not {self.alpha}")
        unknown = [target for target in self.targets if target not in LORA_TARGETS]
        if unknown or not self.targets:
            raise ValueError(
                f"the LoRA targets {unknown} match no layer; choose from {', '.join(LORA_TARGETS)}"
            )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def update(self, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """What the adapter adds to a layer's output."""
        return _widen(dense_matmul(x, a), b * self.scale)


def _widen(narrow: jax.Array, b: jax.Array) -> jax.Array:
    """`narrow @ b.T`. For one token, in a form that XLA folds into the next kernel."""
    if narrow.size > b.shape[1]:
        return dense_matmul(narrow, b)
    # XLA gives a sum of 16 terms a kernel of its own, but not a sum of 17.
    narrow, b = (jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)]) for array in (narrow, b))
    return (narrow[..., None, :].astype(jnp.float32) * b).sum(axis=-1).astype(narrow.dtype)
