"""Putting parameters on the device, each in the type that it is kept in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from model import ModelConfig
from model.families.layout import ParamPath
from model.sharding import distribute
from pallas_ops.quantized import is_packed
from scops.errors import UserError


def place_params(
    params: dict[str, Any], config: ModelConfig, dtype: DTypeLike | None, mesh: Mesh | None
) -> dict[str, Any]:
    placed = {
        path: place(values, dtype_at(path, config, dtype), mesh)
        for path, values in flatten_dict(params).items()
    }
    return unflatten_dict(placed)


def dtype_at(path: ParamPath, config: ModelConfig, dtype: DTypeLike | None) -> DTypeLike | None:
    """A rounded router would choose other experts."""
    return jnp.float32 if config.is_router(path) else dtype


def place(values: Any, dtype: DTypeLike | None, mesh: Mesh | None) -> Any:
    """On the default device, or over a mesh: a dense matrix in `dtype`, a vector in float32."""
    if is_packed(values):
        return distribute(values, mesh) if mesh else values
    if values.ndim < 2:
        dtype = jnp.float32
    elif dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if mesh:
        return distribute(values, mesh, dtype)
    if values.ndim < 2 or _is_on_cpu():
        # `astype` copies. On a CPU the array could otherwise share pages with a file that changes.
        return jax.device_put(values.astype(dtype))
    return sent(values).astype(dtype)


def sent(values: np.ndarray | jax.Array) -> Any:
    """A matrix on the default device, which is checked to have arrived as it was."""
    if isinstance(values, jax.Array) or _is_on_cpu():
        return values
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    array, bits = jax.device_put(values), values.view(f"u{values.itemsize}")
    if not np.array_equal(bits.sum(axis=-2, dtype=bits.dtype), _column_sums(array)):
        raise UserError("a weight was damaged on its way to the device; load the model again")
    return array


@jax.jit
def _column_sums(array: jax.Array) -> jax.Array:
    """Of the bits, as integers that wrap around."""
    bits = array.view(f"u{array.itemsize}")
    return bits.sum(axis=-2).astype(bits.dtype)


def _is_on_cpu() -> bool:
    return bool(jax.device_put(np.int32(0)).device.platform == "cpu")
