"""What the grouped kernels share: persistent blocks, which deal out the tiles of the result."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops.mosaic import Index, multiprocessors


def own_count(tiles: Index) -> jax.Array:
    """How many of the tiles fall to this block."""
    return lax.div(tiles - lax.axis_index("workers") + multiprocessors() - 1, multiprocessors())


def own_tile(index: Index) -> jax.Array:
    """The number of this block's nth tile. Neighbours share their operands, in the L2 cache."""
    return index * multiprocessors() + lax.axis_index("workers")


def padded(array: jax.Array, *multiples: int) -> jax.Array:
    """With zeros, until its last axes are such multiples. At the usual sizes nothing is copied."""
    first = array.ndim - len(multiples)
    added = [-size % each for size, each in zip(array.shape[first:], multiples, strict=True)]
    return jnp.pad(array, [(0, 0)] * first + [(0, count) for count in added])
