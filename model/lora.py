"""Low-rank adapters."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict
from jax.typing import DTypeLike

from pallas_ops.precision import dense_matmul

DROPOUT = "dropout"  # the collection whose presence turns it on; see `dropout_keys`
RANKS = "ranks"  # the collection that hides some ranks from some rows; see `own_ranks`
ALL = "all"  # as a target: every projection inside the layers, but for the routed experts'
EXPERTS = "experts"  # as a target: the three projections of every routed expert
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
DELTA_RULE_TARGETS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
VOCABULARY_TARGETS = EMBEDDING, HEAD = "embed_tokens", "lm_head"
LAYER_EMBEDDINGS, LAYER_PROJECTION = "embed_tokens_per_layer", "per_layer_model_projection"
PER_LAYER_TARGETS = ("per_layer_input_gate", "per_layer_projection", LAYER_PROJECTION)
BEYOND_ALL = (*VOCABULARY_TARGETS, LAYER_PROJECTION, EXPERTS)
TARGETS = (
    *(*LORA_TARGETS, *DELTA_RULE_TARGETS, *PER_LAYER_TARGETS),
    *(*VOCABULARY_TARGETS, EXPERTS, ALL),
)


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
    dropout: float = 0.0  # of each A's input, in training only

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ValueError(f"the LoRA rank must be positive, not {self.rank}")
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"the LoRA alpha must be positive and finite, not {self.alpha}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"the LoRA dropout must be from 0 to below 1, not {self.dropout}")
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
        return name in names or (ALL in names and name not in BEYOND_ALL)

    @property
    def unties(self) -> bool:
        """Whether a tied head comes to differ from the embedding. As in peft, each has its own."""
        return self.adapts(EMBEDDING) or self.adapts(HEAD) or HEAD in self.modules_to_save

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def narrow(self, x: jax.Array, a: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """`x @ a.T`, with dropout if there are keys, one for each row of the batch."""
        if keys is None:
            return dense_matmul(x, a)
        if len(keys) != len(x):
            raise ValueError(f"LoRA dropout needs the batch's {len(keys)} rows, not {len(x)}")
        keep = 1 - self.dropout

        @jax.checkpoint  # Otherwise each adapter would save a mask and a copy of its input.
        def dropped(x: jax.Array, a: jax.Array, keys: jax.Array) -> jax.Array:
            is_kept = jax.vmap(lambda key: jax.random.bernoulli(key, keep, x.shape[1:]))(keys)
            return dense_matmul(jnp.where(is_kept, x, 0), a / keep)

        return dropped(x, a, keys)


def dropout_keys(adapter: dict[str, Any], row_keys: jax.Array) -> dict[str, Any]:
    """The DROPOUT collection: for each adapted matrix, a key for each row.

    Flax's own keys are one a call, so a row's masks would depend on how its batch is split.
    """
    owners = sorted(path[:-1] for path in flatten_dict(adapter) if path[-1] == "a")
    keys = jax.vmap(lambda key: jax.random.split(key, len(owners)), out_axes=1)(row_keys)
    return unflatten_dict({(*owner, "keys"): own for owner, own in zip(owners, keys, strict=True)})


def own_ranks(adapter: dict[str, Any], ranks: jax.Array) -> dict[str, Any]:
    """The RANKS collection: for each adapted matrix, the mask `ranks` [batch, 1, rank]."""
    owners = (path[:-1] for path in flatten_dict(adapter) if path[-1] == "a")
    return unflatten_dict({(*owner, "mask"): ranks for owner in owners})


def factors_in(adapter: Any, lora: LoraConfig, dtype: DTypeLike) -> Any:
    """With each A and B in the dtype of their products. A step then reads half as many bytes."""
    if math.frexp(lora.scale)[0] != 0.5:
        return adapter  # Any scale but a power of two would round them a second time.
    return path_aware_map(
        lambda path, leaf: leaf.astype(dtype) if path[-1] in ("a", "b") else leaf, adapter
    )


def target_of(path: tuple[str, ...]) -> str:
    """The target that covers the matrix whose weight, A or B is at this path."""
    return EXPERTS if EXPERTS in path else path[-2]


def targets_for(names: Collection[str]) -> tuple[str, ...]:
    """Targets that cover these matrices. Only `all` reaches one that a researcher has added."""
    known = tuple(target for target in TARGETS if target in names)
    return known if set(names) <= set(known) else (*known, ALL)


def initializer_of_a(name: str | None) -> nn.initializers.Initializer:
    """As in peft. B starts at zero."""
    if name == EMBEDDING:
        return nn.initializers.normal(1.0)
    stack = (0,) if name == EXPERTS else ()
    return nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", -1, -2, batch_axis=stack)
