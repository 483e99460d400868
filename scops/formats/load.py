"""Any kind of MODEL, told by its content."""

import dataclasses
import functools
import logging
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pallas_ops import QuantizedWeight
from scops.errors import UserError
from scops.formats.adapters import read_adapter
from scops.formats.gguf.file import is_gguf, read_gguf
from scops.formats.gguf.model import open_gguf_model, open_gguf_tokenizer
from scops.formats.hf.model import CONFIG, open_hf_model
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import StoredModel, place
from scops.formats.quantize import quantize_params
from scops.formats.run import load_run
from scops.formats.source import ADAPTER_CONFIG, canonical, locate
from scops.store.record import is_run, run_tokenizer
from scops.text import Tokenizer

logger = logging.getLogger(__name__)


def load_model(
    source: str | Path,
    *,
    dtype: DTypeLike | None = None,
    adapter: str | Path | None = None,
    quantize: str | None = None,
    mesh: Mesh | None = None,
) -> LoadedModel:
    """Load a run folder, a Hugging Face folder, a hub id, a GGUF file or `hub-id:file.gguf` to the default device.

    Dense matrices are cast to `dtype` (None keeps them as stored), and norms and biases to float32. Quantized
    matrices stay packed. `quantize` names a mix of types, such as q4_k_m, for a dense model. With a training
    `mesh`, each matrix goes straight to its shards.
    """
    path = _locate_model(source)
    if is_run(path):
        model = (
            load_run(path, load_model)
            if quantize
            else load_run(path, load_model, dtype=dtype, mesh=mesh)
        )
    else:
        stored, tokenizer = _open(path)
        # The quantizer reads the file itself, so that the dense model is never whole on the device.
        params, fingerprint = stored.load(dtype, mesh, on_host=bool(quantize))
        model = LoadedModel(stored.config, params, tokenizer, canonical(source), fingerprint)

    if quantize:
        if any(isinstance(value, QuantizedWeight) for value in flatten_dict(model.params).values()):
            logger.warning("%s is quantized already: its packed matrices stay as they are.", source)
        params = quantize_params(
            model.params, model.config, quantize, functools.partial(place, dtype=dtype, mesh=mesh)
        )
        model = dataclasses.replace(model, params=params)
    if adapter:
        if model.lora:
            raise UserError(
                f"{source} has an adapter already; export it merged before adding another"
            )
        lora, lora_params = read_adapter(str(adapter), model.config)
        model = dataclasses.replace(model, lora=lora, lora_params=jax.device_put(lora_params))
    return model


def load_tokenizer(source: str | Path) -> Tokenizer:
    """The tokenizer of any MODEL, or of a folder that holds only a tokenizer. No weights are read."""
    path = _locate_model(source, weights=False)
    if path.is_dir():
        return run_tokenizer(path) if is_run(path) else Tokenizer.load(path)
    if tokenizer := open_gguf_tokenizer(read_gguf(path)):
        return tokenizer
    raise UserError(f"{source} has no tokenizer")


def _locate_model(source: str | Path, *, weights: bool = True) -> Path:
    path = locate(source, weights=weights)
    if path.is_file() and path.suffix in (".safetensors", ".json") and not is_gguf(path):
        raise UserError(f"{source} is one file of a model: name its folder, {path.parent}")
    return path


def _open(path: Path) -> tuple[StoredModel, Tokenizer | None]:
    tokenizer: Tokenizer | None
    if not path.is_dir():
        file = read_gguf(path)
        stored, tokenizer = open_gguf_model(file), open_gguf_tokenizer(file)
    elif (path / CONFIG).exists():
        stored, tokenizer = open_hf_model(path), Tokenizer.load(path)
    elif (path / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{path} is an adapter: name its base as the model, and pass this as --adapter"
        )
    else:
        hint = "".join(f"; did you mean {file}?" for file in sorted(path.glob("*.gguf"))[:1])
        raise UserError(f"{path} is not a model: it has no {CONFIG}, and is not a run folder{hint}")
    if tokenizer and tokenizer.vocab_size > stored.config.vocab_size:
        sizes = (
            f"{tokenizer.vocab_size} tokens, but its embedding only {stored.config.vocab_size} rows"
        )
        raise UserError(f"{path}: its tokenizer has {sizes}")
    return stored, tokenizer
