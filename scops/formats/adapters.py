"""An adapter apart from its base: a PEFT folder, one of llama.cpp's GGUF adapters, or a LoRA run."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from model import LoraConfig, ModelConfig
from model.config import LORA_TARGETS
from scops.errors import UserError
from scops.formats.fields import Fields
from scops.formats.gguf.config import ARCHITECTURES
from scops.formats.gguf.file import is_gguf, read_gguf
from scops.formats.gguf.layout import gguf_name, rows_from_gguf
from scops.formats.hf.file import read_safetensors
from scops.formats.hf.layout import hf_name
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import ParamPath, Shape, StoredTensor, parameter_shapes
from scops.formats.run import run_adapter
from scops.formats.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate_adapter
from scops.store.record import RunRecord, is_run
from scops.text.json_file import read_json

logger = logging.getLogger(__name__)

# With any of these set, PEFT computes something other than `W x + scale * B A x` with one scale throughout.
PEFT_VARIANTS = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
STARTS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")

Factors = dict[ParamPath, np.ndarray]  # A path ends in "a" or "b".


def peft_name(path: ParamPath) -> str:
    return f"base_model.model.{hf_name(path[:-1])}.lora_{path[-1].upper()}.weight"


def gguf_adapter_name(path: ParamPath) -> str:
    return f"{gguf_name((*path[:-1], 'weight'))}.lora_{path[-1]}"


def apply_adapter(model: LoadedModel, source: str | Path) -> LoadedModel:
    """The model with an adapter over it."""
    if model.lora:
        raise UserError(
            f"{model.source} has an adapter already; export it merged before adding another"
        )
    lora, lora_params = read_adapter(str(source), model.config)
    return dataclasses.replace(model, lora=lora, lora_params=lora_params)


def read_adapter(source: str, config: ModelConfig) -> tuple[LoraConfig, dict[str, Any]]:
    """An adapter for a model of this config, as the float32 collection `lora`."""
    path = locate_adapter(source)
    if is_run(path):
        lora, lora_params = run_adapter(path)
        if {
            path: factor.shape for path, factor in flatten_dict(lora_params).items()
        } != _factor_shapes(config, lora):
            raise UserError(f"the run {source} tuned a model of another shape")
        tuned = RunRecord.read(path).model.architecture
        if (
            ARCHITECTURES[tuned] != ARCHITECTURES[config.architecture]
        ):  # A Mistral's GGUF says Llama.
            raise UserError(
                f"the run {source} tuned a {tuned} model, not a {config.architecture} one"
            )
        return lora, lora_params
    if not is_gguf(path) and not (path / ADAPTER_CONFIG).is_file():
        raise UserError(
            f"{source} is not an adapter: not a GGUF file, a LoRA run or a folder with {ADAPTER_CONFIG}"
        )
    try:
        lora, factors = _read_peft(path, config) if path.is_dir() else _read_gguf(path, config)
    except ValueError as error:
        raise UserError(f"the adapter {source}: {error}") from None
    shapes = _factor_shapes(config, lora)
    if len(factors) < len(shapes):
        logger.warning(
            "%s adapts %d of the %d matrices of its targets.",
            source,
            len(factors) // 2,
            len(shapes) // 2,
        )
    return lora, unflatten_dict(
        {
            path: jnp.array(factors.get(path, np.zeros(shape)), jnp.float32)
            for path, shape in shapes.items()
        }
    )


def _read_peft(folder: Path, config: ModelConfig) -> tuple[LoraConfig, Factors]:
    settings = read_json(folder / ADAPTER_CONFIG)
    fields = Fields(settings)
    if (kind := fields.get("peft_type", str)) != "LORA":
        raise ValueError(f"the type {kind} is not supported; only LORA is")
    if variants := [key for key in PEFT_VARIANTS if settings.get(key)]:
        raise ValueError(f"{variants[0]} is not supported; merge it with peft, and load the result")
    if (start := settings.get("init_lora_weights")) not in STARTS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"init_lora_weights {start!r} changes the base model; have peft convert it to a plain LoRA"
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ValueError(
            f"{ADAPTER_WEIGHTS} is missing; a .bin file is a pickle, which can run code, so is not read"
        )

    rank, alpha = fields.size("r", 8), fields.get("lora_alpha", float, 8.0)
    if fields.get("use_rslora", bool, False):
        alpha *= math.sqrt(rank)
    factors = _match(read_safetensors(folder / ADAPTER_WEIGHTS), peft_name, config, rank)
    lora = LoraConfig(rank, alpha, _targets(factors))

    # A pattern or a choice of layers may leave any matrix out. A plain list of names leaves none.
    listed = settings.get("target_modules")
    if isinstance(listed, list) and not any("." in str(name) for name in listed):
        if odd := set(map(str, listed)).symmetric_difference(lora.targets):
            raise ValueError(
                f"target_modules and the stored tensors disagree about {', '.join(sorted(odd))}"
            )
        whole = settings.get("layers_to_transform") is None and not settings.get("exclude_modules")
        if whole and (absent := _factor_shapes(config, lora).keys() - factors.keys()):
            raise ValueError(f"{peft_name(min(absent))} is missing; was it made for another model?")
    return lora, factors


def _read_gguf(path: Path, config: ModelConfig) -> tuple[LoraConfig, Factors]:
    file = read_gguf(path)
    fields = Fields(file.metadata)
    if (fields.get("general.type", str, ""), fields.get("adapter.type", str, "")) != (
        "adapter",
        "lora",
    ):
        raise ValueError("this GGUF holds no LoRA adapter")
    if (architecture := fields.get("general.architecture", str)) != ARCHITECTURES[
        config.architecture
    ]:
        raise ValueError(f"it is for a {architecture} model, not a {config.architecture} one")
    for key, value in file.metadata.items():
        if key.endswith(("alora.invocation_tokens", "use_rslora")) and value is not False:
            raise ValueError(f"{key} is not supported")

    rank = next(
        (tensor.shape[0] for name, tensor in file.tensors.items() if name.endswith(".lora_a")), 1
    )
    factors = _match(file.tensors, gguf_adapter_name, config, rank)
    factors |= {
        path: rows_from_gguf(rows, path, config)
        for path, rows in factors.items()
        if path[-1] == "b"
    }
    alpha = fields.get("adapter.lora.alpha", float, 0.0) or float(
        rank
    )  # llama.cpp reads no alpha as a scale of 1.
    return LoraConfig(rank, alpha, _targets(factors)), factors


def _match(
    tensors: Mapping[str, StoredTensor],
    name_of: Callable[[ParamPath], str],
    config: ModelConfig,
    rank: int,
) -> Factors:
    shapes = _factor_shapes(config, LoraConfig(rank))
    paths = {name_of(path): path for path in shapes}
    if not tensors:
        raise ValueError("it holds no tensors")
    factors = {}
    for name, tensor in tensors.items():
        if (path := paths.get(name)) is None:
            raise ValueError(
                f"{name} matches none of this model's layers that adapt: {', '.join(LORA_TARGETS)}"
            )
        if tensor.shape != shapes[path]:
            raise ValueError(
                f"{name} has the shape {tensor.shape}, but this model at rank {rank} needs {shapes[path]}"
            )
        if (partner := name_of((*path[:-1], "b" if path[-1] == "a" else "a"))) not in tensors:
            raise ValueError(f"{partner} is missing")
        factors[path] = tensor.dense()
        if not np.isfinite(factors[path]).all():
            raise ValueError(f"{name} holds NaN or infinity")
    return factors


def _factor_shapes(config: ModelConfig, lora: LoraConfig) -> dict[ParamPath, Shape]:
    shapes: dict[ParamPath, Shape] = {}
    for (*layer, leaf), shape in parameter_shapes(config):
        if leaf == "weight" and layer[-1] in lora.targets:
            shapes |= {(*layer, "a"): (lora.rank, shape[1]), (*layer, "b"): (shape[0], lora.rank)}
    return shapes


def _targets(factors: Factors) -> tuple[str, ...]:
    return tuple(target for target in LORA_TARGETS if any(path[-2] == target for path in factors))
