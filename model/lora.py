"""Low-rank adapters."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from pallas_ops.precision import dense_matmul

ALL = "all"  # as a target: every projection inside the layers
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
DELTA_RULE_TARGETS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
VOCABULARY_TARGETS = EMBEDDING, HEAD = "embed_tokens", "lm_head"
TARGETS = (*LORA_TARGETS, *DELTA_RULE_TARGETS, *VOCABULARY_TARGETS, ALL)


class _AllTargets(tuple[str, ...]):
    """Means `all`, and reads as Llama's seven projections to programs that list the default."""

    def __hash__(self) -> int:
        return hash(ALL)  # No cache may take the seven names for it.


ALL_TARGETS = _AllTargets(LORA_TARGETS)


@dataclass(frozen=True)
class LoraConfig:
    """Each targeted layer computes `W x + alpha / rank * B A x`."""

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] = ALL_TARGETS
    modules_to_save: tuple[str, ...] = ()  # The adapter trains its own copies of these, whole.
    tokens: tuple[int, ...] = ()  # It trains its own rows for these, in the embedding and head.

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ValueError(f"the LoRA rank must be positive, not {self.rank}")
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"the LoRA alpha must be positive and finite, not {self.alpha}")
        unknown = [target for target in self.targets if target not in TARGETS]
        if unknown or not self.targets:
            raise ValueError(
                f"the LoRA targets {unknown} match no layer; choose from {', '.join(TARGETS)}"
            )
        if min(self.tokens, default=0) < 0 or len(set(self.tokens)) < len(self.tokens):
            raise ValueError("the LoRA tokens must be ids from 0 up, each listed once")
        if tuple(self.targets) == (ALL,):
            object.__setattr__(self, "targets", ALL_TARGETS)

    @property
    def target_names(self) -> tuple[str, ...]:
        """The targets as a file should spell them."""
        return (ALL,) if isinstance(self.targets, _AllTargets) else self.targets

    def adapts(self, name: str | None) -> bool:
        """Whether the matrices of this name get an A and a B."""
        names = self.target_names
        return name in names or (ALL in names and name not in VOCABULARY_TARGETS)

    @property
    def unties(self) -> bool:
        """Whether a tied head comes to differ from the embedding. As in peft, each has its own."""
        return self.adapts(EMBEDDING) or self.adapts(HEAD) or HEAD in self.modules_to_save

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def update(self, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """What the adapter adds to a layer's output."""
        return _widen(dense_matmul(x, a), b * self.scale)


def targets_for(names: Collection[str]) -> tuple[str, ...]:
    """Targets that cover these matrices. Only `all` reaches one that a researcher has added."""
    known = tuple(target for target in TARGETS if target in names)
    return known if set(names) <= set(known) else (*known, ALL)


def initializer_of_a(name: str | None) -> nn.initializers.Initializer:
    """As in peft. B starts at zero."""
    if name == EMBEDDING:
        return nn.initializers.normal(1.0)
    return nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=1, out_axis=0)


def _widen(narrow: jax.Array, b: jax.Array) -> jax.Array:
    """`narrow @ b.T`. For one token, in a form that XLA folds into the next kernel."""
    if narrow.size > b.shape[1]:
        return dense_matmul(narrow, b)
    # XLA gives a sum of 16 terms a kernel of its own, but not a sum of 17.
    narrow, b = (jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)]) for array in (narrow, b))
    return (narrow[..., None, :].astype(jnp.float32) * b).sum(axis=-1).astype(narrow.dtype)
