"""Where arrays live: over a mesh or, if the mesh is None, on one device with no sharding at all."""

import functools
import logging
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from model.sharding import ROWS, WHOLE, mesh_of, shardings
from scops.config import Config
from scops.errors import UserError

logger = logging.getLogger(__name__)


def device() -> Any:
    return jax.local_devices()[0]


def make_mesh(config: Config) -> Mesh | None:
    """Neighbours along `fsdp` talk at every layer, so they share a host where they can."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    data, fsdp = mesh_shape(config, len(devices), may_idle=jax.process_count() == 1)
    if data * fsdp < len(devices):
        logger.warning(
            "Training on %d of the %d devices, to suit mesh and the batch.",
            data * fsdp,
            len(devices),
        )
    return mesh_of(devices, data, fsdp) if data * fsdp > 1 else None


def mesh_shape(config: Config, devices: int, *, may_idle: bool) -> tuple[int, int]:
    """The sizes of `data` and `fsdp`. -1 takes the most devices that get equal shares of rows."""
    data, fsdp = config.mesh.data, config.mesh.fsdp
    train = config.train
    rows = train.batch_size // train.accumulation
    fixed = abs(data * fsdp)
    named = f"mesh.data={data} and mesh.fsdp={fsdp}"
    if fixed > devices:
        raise UserError(f"{named} need {fixed} devices, but there are {devices}")
    if -1 in (data, fsdp):
        free = devices // fixed
        if may_idle:
            free = max((n for n in range(1, free + 1) if rows % (n * fixed) == 0), default=1)
        data, fsdp = (abs(data), free) if fsdp == -1 else (free, fsdp)
    if data * fsdp < devices and not may_idle:
        raise UserError(
            f"{named} use {data * fsdp} devices, but several processes must use all of "
            f"their {devices}"
        )
    if rows % (data * fsdp):
        raise UserError(
            f"train.batch_size ({train.batch_size}) must be a multiple of train.accumulation "
            f"({train.accumulation}) times the mesh's {data * fsdp} devices"
        )
    return data, fsdp


def placed[Tree](tree: Tree, mesh: Mesh | None = None) -> Tree:
    """The shapes of variables or of a state, each with its sharding."""
    where = shardings(tree, mesh) if mesh else jax.tree.map(lambda _: whole(None), tree)
    return jax.tree.map(
        lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at), tree, where
    )


def whole(mesh: Mesh | None) -> Sharding:
    return (
        NamedSharding(mesh, WHOLE) if mesh else jax.sharding.make_single_device_sharding(device())
    )


def by_rows(mesh: Mesh | None) -> Sharding:
    return NamedSharding(mesh, ROWS) if mesh else whole(None)


def own_rows(count: int, mesh: Mesh | None) -> slice:
    """Which of a batch's rows go to this process's devices."""
    if mesh is None:
        return slice(None)
    own = [
        index
        for index, device in enumerate(mesh.devices.flat)
        if device.process_index == jax.process_index()
    ]
    return slice(own[0] * count // mesh.size, (own[-1] + 1) * count // mesh.size)


def send(rows: Any, mesh: Mesh | None = None) -> Any:
    """Start copying this process's rows of a batch to its devices, and return at once."""
    if mesh is None:
        return jax.device_put(rows, whole(None))

    def one(own: np.ndarray) -> jax.Array:
        shape = len(own) * mesh.size // len(mesh.local_devices), *own.shape[1:]
        return jax.make_array_from_process_local_data(by_rows(mesh), own, shape)

    return jax.tree.map(one, rows)


def all_gather(numbers: list[int], mesh: Mesh | None) -> Any:
    """Every process's numbers as a row, among rows of zeros. It returns before they arrive."""
    if mesh is None or jax.process_count() == 1:
        return np.array([numbers])
    own = np.zeros((len(mesh.local_devices), len(numbers)), np.int32)
    own[0] = numbers
    return everywhere(send(own, mesh), mesh)


def everywhere(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Whole on each device, where any process can read it. Every process must call this."""
    return _gatherer(mesh)(array) if mesh else array


@functools.cache
def _gatherer(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=whole(mesh))


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def device_bytes(tree: Any) -> int:
    """What one device holds of it."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
