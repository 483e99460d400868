"""The type that each weight is exported in, and its values in that type, the adapter merged."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike

from pallas_ops import QuantizedWeight
from pallas_ops.weights import Weight, dense
from scops.errors import UserError
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import FLOATS, ParamPath, Shape
from scops.formats.quantize import MIXES, kind_in_mix, quantize_matrix


class PendingTensor(NamedTuple):
    """All that a header needs. The data is computed in its turn, so one is held at a time."""

    kind: str
    shape: Shape
    compute: Callable[[], np.ndarray]

    @classmethod
    def of(cls, values: Weight | np.ndarray, kind: str, name: str) -> "PendingTensor":
        return cls(kind, values.shape, partial(_encode, values, None, kind, name))

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return prod(self.shape) // block_size * block_bytes


class Update(NamedTuple):
    """What an adapter adds to a matrix: `scale * b @ a`."""

    a: jax.Array
    b: jax.Array
    scale: float

    @jax.jit
    def dense(self) -> jax.Array:
        return self.scale * jnp.matmul(
            self.b, self.a, precision="highest", preferred_element_type=jnp.float32
        )


def stored_kind(weight: Weight) -> str:
    if isinstance(weight, QuantizedWeight):
        return weight.kind
    return next(kind for kind, dtype in FLOATS.items() if dtype == weight.dtype)


def matrix_kinds(model: LoadedModel) -> dict[ParamPath, str]:
    return {
        path: stored_kind(weight)
        for path, weight in flatten_dict(model.params).items()
        if len(weight.shape) == 2
    }


def merged_tensors(
    model: LoadedModel, target: str, vector_kind: str
) -> dict[ParamPath, PendingTensor]:
    """Every weight, with the matrices in the float type or the mix that `target` names."""
    updates = _updates(model)
    kinds = _choose_kinds(model, target)
    tensors = {}
    for path, weight in flatten_dict(model.params).items():
        kind = kinds.get(path, vector_kind)
        compute = partial(_encode, weight, updates.get(path), kind, "/".join(path))
        tensors[path] = PendingTensor(kind, weight.shape, compute)
    return tensors


def _choose_kinds(model: LoadedModel, target: str) -> dict[ParamPath, str]:
    stored = matrix_kinds(model)
    if target not in MIXES:
        return dict.fromkeys(stored, target.upper())
    weights = flatten_dict(model.params)
    plans = {
        mix: {path: kind_in_mix(mix, path, weights[path].shape[1], model.config) for path in stored}
        for mix in MIXES
    }
    agreement = {mix: len(plan.items() & stored.items()) for mix, plan in plans.items()}
    # Publishers vary a mix by a few tensors. A source nearest to this mix keeps its own choices.
    if agreement[target] == max(agreement.values()) > len(stored) / 2:
        return plans[target] | {path: kind for path, kind in stored.items() if kind not in FLOATS}
    return plans[target]


def _updates(model: LoadedModel) -> dict[ParamPath, Update]:
    if model.lora is None:
        return {}
    lora: dict[ParamPath, Any] = flatten_dict(model.lora_params)
    return {
        (*path[:-1], "weight"): Update(lora[*path[:-1], "a"], b, model.lora.scale)
        for path, b in lora.items()
        if path[-1] == "b" and np.asarray(b).any()
    }


def _encode(weight: Weight | np.ndarray, update: Update | None, kind: str, name: str) -> np.ndarray:
    if isinstance(weight, QuantizedWeight) and weight.kind == kind and update is None:
        return weight.to_ggml()
    if kind not in FLOATS:
        change = update.dense() if update and isinstance(weight, QuantizedWeight) else None
        return quantize_matrix(_dense(weight, update, FLOATS["F32"])[0], kind, name, change)
    values, is_finite = _dense(weight, update, FLOATS[kind])
    if not is_finite:
        too_large = ", or a value too large for f16, which bf16 would hold" if kind == "F16" else ""
        raise UserError(f"cannot export {name}: it holds NaN or infinity{too_large}")
    return np.asarray(values)


@partial(jax.jit, static_argnames="dtype")
def _dense(weight: Weight, update: Update | None, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Rounded once, after the merge."""
    values = dense(weight)
    if update is not None:
        values += update.dense()
    return values.astype(dtype), (jnp.abs(values) <= float(jnp.finfo(dtype).max)).all()
