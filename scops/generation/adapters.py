"""Many adapters as one, so that their rows share a batch.

Their ranks stand side by side, and each row sees only its own adapter's. The arithmetic is that of
one adapter with all the ranks.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from model import LoraConfig
from model.lora import targets_for
from scops.errors import UserError

RANK_AXES = {"a": -2, "b": -1}  # The factors of routed experts have one more axis in front.


class Adapter(NamedTuple):
    lora: LoraConfig
    params: Mapping[str, Any]  # the collection `lora`


class Stack(NamedTuple):
    lora: LoraConfig
    params: dict[str, Any]
    ranks: dict[str | None, np.ndarray]  # which are each adapter's own; None is the base

    @classmethod
    def of(cls, adapters: Mapping[str, Adapter], dtype: DTypeLike) -> "Stack":
        ends = np.cumsum([adapter.lora.rank for adapter in adapters.values()]).tolist()
        rank = ends[-1] + -ends[-1] % 8  # Tensor cores want multiples of 8.
        ranks: dict[str | None, np.ndarray] = {None: np.zeros(rank, bool)}
        stacked: dict[tuple[str, ...], np.ndarray] = {}
        for (name, (lora, params)), end in zip(adapters.items(), ends, strict=True):
            own = slice(end - lora.rank, end)
            ranks[name] = np.zeros(rank, bool)
            ranks[name][own] = True
            for path, matrix in flatten_dict(params).items():
                by_rank = _by_rank(name, path, np.asarray(matrix, np.float32), lora).astype(dtype)
                if path not in stacked:
                    stacked[path] = np.zeros((rank, *by_rank.shape[1:]), dtype)
                if by_rank.shape[1:] != stacked[path].shape[1:]:
                    raise UserError(f"the adapter {name} is for a model of another shape")
                stacked[path][own] = by_rank
        names = {name for adapter in adapters.values() for name in adapter.lora.target_names}
        matrices: Any = {
            path: np.moveaxis(array, 0, RANK_AXES[path[-1]]) for path, array in stacked.items()
        }
        lora = LoraConfig(rank, alpha=rank, targets=targets_for(names))
        return cls(lora, jax.tree.map(jnp.asarray, unflatten_dict(matrices)), ranks)


def _by_rank(name: str, path: tuple[str, ...], matrix: np.ndarray, lora: LoraConfig) -> np.ndarray:
    if lora.tokens or lora.modules_to_save:
        raise UserError(
            f"the adapter {name} has its own copies of some weights (lora.tokens or "
            "modules_to_save), so it cannot share a batch with others: run it as the only model"
        )
    if not np.isfinite(matrix).all():  # It would spoil the other adapters' rows too.
        raise UserError(f"the adapter {name} holds a NaN or an infinity in {'/'.join(path)}")
    scaled = matrix * lora.scale if path[-1] == "b" else matrix
    return np.moveaxis(scaled, RANK_AXES[path[-1]], 0)
