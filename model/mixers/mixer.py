"""What every mixer is given, and what it must offer."""

from typing import Any, ClassVar, NamedTuple

import jax
from jax.typing import DTypeLike

from model.layers import Layer
from model.rope import Rotation


class Placement(NamedTuple):
    """Where the tokens of one pass stand. The lengths are [batch]."""

    rotation: Rotation
    segment_ids: jax.Array | None = None  # in packed rows
    prompt_lengths: jax.Array | None = None  # in a prefill, whose rows are padded on the right
    cached_lengths: jax.Array | None = None  # in decoding, which adds one token to each row


class Mixer(Layer):
    NAME: ClassVar[str]  # its place in a layer's parameters

    config: Any

    def __call__(self, x: jax.Array, at: Placement, state: Any) -> tuple[jax.Array, Any]:
        """The output for x [batch, length, width], and the state after it. Training has none."""
        raise NotImplementedError

    @staticmethod
    def empty_state(config: Any, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        """For rows that grow to `capacity` tokens."""
        raise NotImplementedError
