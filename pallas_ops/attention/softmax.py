"""Tiles of scores in registers, and the softmax that is built up over them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import Ref, filled, load, spread

TILE = plgpu.Layout.WGMMA  # how the tensor cores leave a result in registers
PER_ROW, PER_COLUMN = TILE.reduce(1), TILE.reduce(0)
LOG2_E = math.log2(math.e)  # The hardware's exponential is base 2.
FLOOR = -1e30  # a maximum below every score, yet finite, so that a hidden row gives 0 and not NaN


def along_rows(vector: jax.Array, like: jax.Array) -> jax.Array:
    return spread(vector, like.shape, (0,), TILE)


def along_columns(vector: Ref, like: jax.Array) -> jax.Array:
    """Load one value for each column."""
    return spread(load(vector, PER_COLUMN), like.shape, (1,), TILE)


class Softmax(NamedTuple):
    """The online softmax of each row, in base 2."""

    running_max: jax.Array  # of the scaled scores
    running_sum: jax.Array  # of the exponentials, relative to the running max

    @classmethod
    def start(cls, rows: int) -> "Softmax":
        return cls(filled((rows,), FLOOR, PER_ROW), filled((rows,), 0, PER_ROW))

    def update(self, scores: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """Take in a tile. Also returns its unnormalized weights, and the rescaling of past sums."""
        new_max = jnp.maximum(self.running_max, scores.max(axis=1) * (scale * LOG2_E))
        weights = jnp.exp2(scores * (scale * LOG2_E) - along_rows(new_max, scores))
        rescale = jnp.exp2(self.running_max - new_max)
        return Softmax(new_max, self.running_sum * rescale + weights.sum(axis=1)), weights, rescale

    def normalize(self, weighted: jax.Array) -> jax.Array:
        return weighted * along_rows(1 / jnp.maximum(self.running_sum, 1e-30), weighted)

    def logsumexp(self) -> jax.Array:
        return self.running_max + jnp.log2(jnp.maximum(self.running_sum, 1e-30))
