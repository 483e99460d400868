"""What generation keeps of the tokens so far."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from model.config import ModelConfig
from model.mixers import MODULES


class KVCache(NamedTuple):
    """JAX clamps a write past the end, so the caller keeps `lengths` under what it allocated."""

    layers: tuple[Any, ...]  # each mixer's own state
    lengths: jax.Array  # [batch], the tokens of each row

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int, dtype: DTypeLike) -> "KVCache":
        mixers = map(config.mixer, range(config.layers))
        states = (MODULES[type(one)].empty_state(one, batch, capacity, dtype) for one in mixers)
        return cls(tuple(states), jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        """The most tokens whose keys and values any layer holds."""
        return max(getattr(state, "slots", 0) for state in self.layers)
