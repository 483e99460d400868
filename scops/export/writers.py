"""The four things that an export can be. `target` is a float type (f32, f16, bf16) or a mix of block types."""

import json
from pathlib import Path
from typing import Any

import gguf
from flax.traverse_util import flatten_dict

from scops.errors import UserError
from scops.export.containers import write_gguf, write_safetensors
from scops.export.destination import base_locations
from scops.export.gguf_tokenizer import tokenizer_to_gguf
from scops.export.weights import PendingTensor, merged_tensors
from scops.formats.adapters import gguf_adapter_name, peft_name
from scops.formats.dtypes import resolve_dtype
from scops.formats.gguf.config import ARCHITECTURES, config_to_gguf, rope_freqs
from scops.formats.gguf.file import is_gguf, read_gguf
from scops.formats.gguf.layout import ROPE_FREQS, gguf_name, rows_to_gguf
from scops.formats.hf.config import config_to_hf
from scops.formats.hf.layout import hf_name
from scops.formats.hf.model import CONFIG, WEIGHTS
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import ParamPath
from scops.formats.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, HUB_SOURCE, locate

INHERITED = (
    "general.license",
    "general.sampling.",
)  # prefixes of the keys that a GGUF hands on to its export


def write_hf_model(model: LoadedModel, folder: Path, target: str) -> None:
    try:
        config = config_to_hf(model.config)
    except ValueError as error:
        raise UserError(str(error)) from None
    dtype, tokenizer = resolve_dtype(target).name, model.tokenizer
    config |= {"dtype": dtype, "torch_dtype": dtype}  # for transformers 5 and 4
    config["bos_token_id"] = tokenizer and tokenizer.bos_id
    config["eos_token_id"] = tokenizer and tokenizer.eos_id
    _start_folder(model, folder, CONFIG, config)
    tensors = merged_tensors(model, target, vector_kind=target.upper())
    write_safetensors(folder / WEIGHTS, {hf_name(path): tensor for path, tensor in tensors.items()})


def write_peft_adapter(model: LoadedModel, folder: Path, target: str) -> None:
    assert model.lora
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_locations(model.source)[0],
        "r": model.lora.rank,
        "lora_alpha": int(model.lora.alpha) if model.lora.alpha % 1 == 0 else model.lora.alpha,
        "target_modules": model.lora.targets,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    _start_folder(model, folder, ADAPTER_CONFIG, config)
    write_safetensors(
        folder / ADAPTER_WEIGHTS,
        {peft_name(path): tensor for path, tensor in _factors(model, target).items()},
    )


def write_gguf_model(model: LoadedModel, path: Path, target: str) -> None:
    try:
        metadata = (
            config_to_gguf(model.config) | _general("model", path, target) | _inherited(model)
        )
    except ValueError as error:
        raise UserError(f"{error}; export to a folder instead") from None
    metadata |= tokenizer_to_gguf(model.tokenizer, model.config.vocab_size)
    tensors = {
        gguf_name(param): _in_gguf_order(tensor, param, model)
        for param, tensor in merged_tensors(model, target, vector_kind="F32").items()
    }
    if (divisors := rope_freqs(model.config)) is not None:
        tensors[ROPE_FREQS] = PendingTensor.of(divisors, "F32", ROPE_FREQS)
    write_gguf(path, metadata, tensors)


def write_gguf_adapter(model: LoadedModel, path: Path, target: str) -> None:
    assert model.lora
    metadata = _general("adapter", path, target) | {
        "general.architecture": ARCHITECTURES[model.config.architecture],
        "adapter.type": "lora",
        "adapter.lora.alpha": float(model.lora.alpha),
    }
    tensors = {
        gguf_adapter_name(param): _in_gguf_order(tensor, param, model)
        if param[-1] == "b"
        else tensor
        for param, tensor in _factors(model, target).items()
    }
    write_gguf(path, metadata, tensors)


def _start_folder(
    model: LoadedModel, folder: Path, config_name: str, config: dict[str, Any]
) -> None:
    folder.mkdir()
    (folder / config_name).write_text(json.dumps(config, indent=2) + "\n")
    if model.tokenizer:
        model.tokenizer.save(folder)


def _factors(model: LoadedModel, target: str) -> dict[ParamPath, PendingTensor]:
    factors = flatten_dict(model.lora_params)
    return {
        path: PendingTensor.of(values, target.upper(), "/".join(path))
        for path, values in factors.items()
    }


def _general(kind: str, path: Path, target: str) -> dict[str, Any]:
    return {
        "general.type": kind,
        "general.name": path.stem,
        "general.file_type": gguf.LlamaFileType[
            "ALL_F32" if target == "f32" else f"MOSTLY_{target.upper()}"
        ].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _inherited(model: LoadedModel) -> dict[str, Any]:
    """The licence of the GGUF that the weights came from, and the sampling defaults that llama.cpp serves it with."""
    base = base_locations(model.source)[0]
    is_hub_file = (match := HUB_SOURCE.fullmatch(base)) and match["file"]
    metadata = read_gguf(locate(base)).metadata if is_hub_file or is_gguf(Path(base)) else {}
    return {
        key: value
        for key, value in metadata.items()
        if key.startswith(INHERITED) and type(value) in (str, int, float)
    }


def _in_gguf_order(tensor: PendingTensor, path: ParamPath, model: LoadedModel) -> PendingTensor:
    return tensor._replace(compute=lambda: rows_to_gguf(tensor.compute(), path, model.config))
