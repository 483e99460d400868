"""Where arrays live. The state is created, restored and stepped on the shardings that are given here."""

from typing import Any

import jax


def device() -> Any:
    return jax.local_devices()[0]


def placed[Tree](tree: Tree) -> Tree:
    """The shapes of a tree's arrays, each with its sharding."""
    sharding = jax.sharding.make_single_device_sharding(device())
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def send[Tree](tree: Tree) -> Tree:
    """Start copying host arrays to the device, and return at once."""
    return jax.device_put(tree, jax.sharding.make_single_device_sharding(device()))


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
