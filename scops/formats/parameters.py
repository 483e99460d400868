"""The parameters that a config calls for, and their way from a memory-mapped file to the device."""

import hashlib
import logging
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from model import ModelConfig
from model.sharding import distribute
from pallas_ops.quantized import QuantizedWeight, is_packed
from scops.errors import UserError

logger = logging.getLogger(__name__)

ParamPath = tuple[str, ...]
Shape = tuple[int, ...]
FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
MAX_THREADS = 8


class StoredTensor(NamedTuple):
    """A tensor as it lies in a file."""

    data: np.ndarray  # uint8: `shape`, with the last axis in bytes
    kind: str  # GGML's or safetensors' name for its type; they agree on the floats
    shape: Shape

    def dense(self) -> np.ndarray:
        """Floats as they are, with no copy. A block type becomes float32."""
        if self.kind in FLOATS:
            return self.data.view(FLOATS[self.kind]).reshape(self.shape)
        try:
            return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.kind])
        except (KeyError, NotImplementedError):
            raise UserError(f"tensors of type {self.kind} are not supported") from None


def map_file(path: Path) -> np.ndarray:
    """A file's bytes, which are read only when they are touched."""
    try:
        return (
            np.asarray(np.memmap(path, np.uint8, "r"))
            if path.stat().st_size
            else np.empty(0, np.uint8)
        )
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def parameter_shapes(config: ModelConfig) -> Iterator[tuple[ParamPath, Shape]]:
    """Lazily, since a damaged config may ask for a billion layers."""
    width, queries, keys = (
        config.width,
        config.heads * config.head_dim,
        config.kv_heads * config.head_dim,
    )
    yield ("embed_tokens", "weight"), (config.vocab_size, width)
    for layer in (f"layers_{index}" for index in range(config.layers)):
        yield (layer, "input_layernorm", "weight"), (width,)
        for name, rows in ("q_proj", queries), ("k_proj", keys), ("v_proj", keys):
            yield (layer, "self_attn", name, "weight"), (rows, width)
            if config.qkv_bias:
                yield (layer, "self_attn", name, "bias"), (rows,)
        if config.qk_norm:
            yield (layer, "self_attn", "q_norm", "weight"), (config.head_dim,)
            yield (layer, "self_attn", "k_norm", "weight"), (config.head_dim,)
        yield (layer, "self_attn", "o_proj", "weight"), (width, queries)
        yield (layer, "post_attention_layernorm", "weight"), (width,)
        yield (layer, "mlp", "gate_proj", "weight"), (config.ffn_width, width)
        yield (layer, "mlp", "up_proj", "weight"), (config.ffn_width, width)
        yield (layer, "mlp", "down_proj", "weight"), (width, config.ffn_width)
    yield ("norm", "weight"), (width,)
    if not config.tied_embeddings:
        yield ("lm_head", "weight"), (config.vocab_size, width)


def match_tensors(
    config: ModelConfig,
    tensors: Mapping[str, StoredTensor],
    name_of: Callable[[ParamPath], str],
    origin: Path,
) -> dict[ParamPath, StoredTensor]:
    """Each parameter's tensor. One that is missing, misshapen or left over means that this is another model."""
    matched, unused = {}, dict(tensors)
    for path, shape in parameter_shapes(config):
        name = name_of(path)
        if name not in unused:
            raise UserError(f"{origin} lacks the tensor {name}")
        matched[path] = unused.pop(name)
        if matched[path].shape != shape:
            raise UserError(
                f"{origin}: {name} has the shape {matched[path].shape}, but its config calls for {shape}"
            )
    if unused:
        names = ", ".join(list(unused)[:3]) + (
            f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        )
        raise UserError(
            f"{origin} holds tensors that a {config.architecture} model of this config has no use for: {names}"
        )
    return matched


class StoredModel(NamedTuple):
    """A model whose headers have been checked, and whose weights have not been read yet."""

    config: ModelConfig
    tensors: dict[ParamPath, StoredTensor]
    reorder: Callable[[np.ndarray, ParamPath], np.ndarray] = lambda rows, path: (
        rows
    )  # into the model's order

    def load(
        self, dtype: DTypeLike | None, mesh: Mesh | None = None, *, on_host: bool = False
    ) -> tuple[dict[str, Any], str]:
        """The parameters, and their fingerprint. With `on_host`, floats stay views of the file."""
        kinds = Counter(tensor.kind for tensor in self.tensors.values())
        if unpacked := [
            f"{n} {kind}"
            for kind, n in kinds.items()
            if kind not in (*FLOATS, *QuantizedWeight.KINDS)
        ]:
            logger.warning(
                "No kernel reads these tensors packed, so they are dequantized: %s.",
                ", ".join(unpacked),
            )
        device = jax.config.jax_default_device  # Other threads do not inherit it.

        def load_one(path: ParamPath) -> tuple[Any, int]:
            data, kind, shape = self.tensors[path]
            checksum, data = zlib.crc32(data.data), self.reorder(data, path)
            with jax.default_device(device):
                if len(shape) == 2 and kind in QuantizedWeight.KINDS:
                    value: Any = QuantizedWeight.from_ggml(data, kind, shape)
                else:
                    value = StoredTensor(data, kind, shape).dense()
                if not (on_host and isinstance(value, np.ndarray)):
                    value = place(value, dtype, mesh)
            return jax.block_until_ready(value), checksum  # Waiting bounds the copies in flight.

        # A tensor is on the device twice while it is repacked, so the largest go first, while there is most room.
        by_size = sorted(self.tensors, key=lambda path: -self.tensors[path].data.size)
        with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
            loaded = dict(zip(by_size, pool.map(load_one, by_size), strict=True))
        values, checksums = zip(*(loaded[path] for path in self.tensors), strict=True)
        return unflatten_dict(dict(zip(self.tensors, values, strict=True))), self._fingerprint(
            checksums
        )

    def _fingerprint(self, checksums: tuple[int, ...]) -> str:
        config, tensors = (
            self.config,
            [(tensor.kind, tensor.shape) for tensor in self.tensors.values()],
        )
        scaling = config.rope_scaling and (config.rope_scaling.type, config.rope_scaling.factor)
        described = tensors, checksums, config.heads, config.norm_eps, config.rope_theta, scaling
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def place[Tree](params: Tree, dtype: DTypeLike | None, mesh: Mesh | None = None) -> Tree:
    """Move parameters to the default device, or over a mesh: dense matrices in `dtype`, norms and biases in float32."""

    def one(value: Any) -> Any:
        if is_packed(value):
            return distribute(value, mesh) if mesh else value
        return _place_dense(value, dtype, mesh)

    return jax.tree.map(one, params, is_leaf=is_packed)


def _place_dense(
    values: np.ndarray | jax.Array, dtype: DTypeLike | None, mesh: Mesh | None
) -> jax.Array:
    if values.ndim == 1:
        dtype = jnp.float32
    elif dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if mesh:
        return distribute(values, mesh, dtype)
    if values.ndim == 1 or jax.device_put(np.int32(0)).device.platform == "cpu":
        # `astype` always copies. On a CPU an array may otherwise share the pages of a file that can change.
        return jax.device_put(values.astype(dtype))
    return jax.device_put(values).astype(dtype)
