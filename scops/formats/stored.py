"""A model in a file, matched against its config, and its way to the device."""

import logging
import os
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from model import ModelConfig
from model.families.family import Spelling
from model.families.layout import ParamPath, Shape
from model.parameters import variable_shapes
from pallas_ops import QuantizedWeight
from pallas_ops.quantized.kinds import KINDS
from pallas_ops.weights import Weight
from scops.errors import UserError
from scops.formats.fingerprint import fingerprint
from scops.formats.placement import dtype_at, place, sent
from scops.formats.quantize import quantize_weight
from scops.formats.tensors import FLOATS, StoredTensor, Tensor
from scops.text import Tokenizer

logger = logging.getLogger(__name__)

MAX_THREADS = 8
# The types whose packed matrices grow notably, from the file to the device.
WIDENED = {name for name, kind in KINDS.items() if kind.growth > 1.15}


class Wanted(NamedTuple):
    """A parameter, and the shape of its tensor in a file."""

    path: ParamPath
    shape: Shape


def wanted_tensors(
    config: ModelConfig,
    spelling: Spelling,
    name_of: Callable[[ParamPath], str],
    shapes: Mapping[ParamPath, Shape] | None = None,
) -> dict[str, Wanted]:
    """By their names in the file: the model's parameters, or else those in `shapes`."""
    return {
        name_of(path): Wanted(path, spelling.layout(path, config).encoding.shape(shape))
        for path, shape in (shapes or variable_shapes(config)["params"]).items()
    }


def match_tensors(
    wanted: Mapping[str, Wanted], tensors: Mapping[str, Tensor], file: Path
) -> dict[ParamPath, Tensor]:
    """A tensor that is missing, misshapen or left over means that this is another model."""
    for name, (_, shape) in wanted.items():
        if name not in tensors:
            raise UserError(f"{file} lacks the tensor {name}")
        if tensors[name].shape != shape:
            raise UserError(
                f"{file}: {name} has the shape {tensors[name].shape}, "
                f"but its config calls for {shape}"
            )
    if unused := [name for name in tensors if name not in wanted]:
        names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if unused[3:] else "")
        raise UserError(f"{file} holds tensors that a model of its config has no use for: {names}")
    return {path: tensors[name] for name, (path, _) in wanted.items()}


class Origin(NamedTuple):
    """What a model's files hold beside its parameters, for an export to carry over."""

    path: Path  # a folder, or a GGUF's first shard
    metadata: Mapping[str, Any]  # the whole of config.json, or of a GGUF's keys
    untouched: Mapping[str, StoredTensor]  # by name: a vision tower, a multi-token prediction block
    prefix: str = "model."  # of the text model's tensors in a folder
    types: Mapping[str, gguf.GGUFValueType] = {}  # of a GGUF's keys
    joined: Mapping[str, tuple[str, ...]] = {}  # the tensors that held several, and those


class StoredModel(NamedTuple):
    """A model whose headers have been checked, and whose weights have not been read yet."""

    config: ModelConfig
    tensors: dict[ParamPath, Tensor]
    spelling: Spelling
    tokenizer: Tokenizer | None
    origin: Origin

    def load(
        self, dtype: DTypeLike | None, mesh: Mesh | None = None, *, quantize: str | None = None
    ) -> tuple[dict[str, Any], str]:
        """The parameters, and their fingerprint. `quantize` names a mix for dense matrices."""
        _report_growth(self.tensors.values())
        device = jax.config.jax_default_device  # Other threads do not inherit it.
        # With several threads at a GPU at once, a tensor has come out damaged, if rarely.
        turn = threading.Lock()

        def load_one(path: ParamPath) -> tuple[Any, int]:
            with self.tensors[path].read() as tensor:
                checksum = zlib.crc32(tensor.data.data)  # This brings its pages in.
                with turn, jax.default_device(device):
                    value: Weight | np.ndarray = self._parameter(path, tensor)
                    if quantize:
                        value = quantize_weight(path, value, self.config, quantize)
                    value = place(value, dtype_at(path, self.config, dtype), mesh)
                    return jax.block_until_ready(value), checksum

        # Repacking holds a tensor twice, so the largest go first, while there is most room.
        by_size = sorted(self.tensors, key=lambda path: -self.tensors[path].nbytes)
        # The quantizer is slower than reading, so more threads would only hold more tensors.
        threads = 1 if quantize else min(MAX_THREADS, os.cpu_count() or 1)
        with ThreadPoolExecutor(threads) as pool:
            loaded = dict(zip(by_size, pool.map(load_one, by_size), strict=True))
        params = unflatten_dict({path: loaded[path][0] for path in self.tensors})
        checksums = {path: checksum for path, (_, checksum) in loaded.items()}
        return params, fingerprint(self.config, self.tensors, checksums)

    def fingerprint(self) -> str:
        """Reads every weight, but keeps none."""
        checksums = {}
        for path, stored in self.tensors.items():
            with stored.read() as tensor:
                checksums[path] = zlib.crc32(tensor.data.data)
        return fingerprint(self.config, self.tensors, checksums)

    def _parameter(self, path: ParamPath, tensor: StoredTensor) -> np.ndarray | QuantizedWeight:
        data, kind, shape = tensor
        layout = self.spelling.layout(path, self.config)
        if len(shape) > 1 and kind in QuantizedWeight.KINDS and not self.config.is_router(path):
            rows = layout.from_file(data).reshape(-1, data.shape[-1])
            return QuantizedWeight.from_ggml(sent(rows), kind, shape)
        return layout.from_file(tensor.dense())


def _report_growth(tensors: Collection[Tensor]) -> None:
    """Warn of the types that take more room on the device than in the file."""
    readable = (*FLOATS, *QuantizedWeight.KINDS)
    if expanded := Counter(tensor.kind for tensor in tensors if tensor.kind not in readable):
        logger.warning(
            "No kernel reads these tensors packed, so they are dequantized: %s.",
            ", ".join(f"{count} {kind}" for kind, count in expanded.items()),
        )
    if widened := [tensor for tensor in tensors if tensor.kind in WIDENED]:
        added = sum(tensor.nbytes * (KINDS[tensor.kind].growth - 1) for tensor in widened)
        logger.warning(
            "The %s tensors are repacked exactly, in wider codes, which adds %.1f MiB.",
            ", ".join(sorted({tensor.kind for tensor in widened})),
            added / 2**20,
        )
