"""The block for multi-token prediction: a folder's `mtp.*`, or a GGUF's last block."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from model import ModelConfig
from model.families.family import Spelling
from model.families.layout import ParamPath
from model.mtp import block_config, block_shapes
from scops.errors import UserError
from scops.formats.gguf.file import is_gguf, read_gguf
from scops.formats.gguf.layout import gguf_name
from scops.formats.gguf.model import split_joined
from scops.formats.hf.experts import with_stacks
from scops.formats.hf.layout import hf_name
from scops.formats.loaded import LoadedModel
from scops.formats.stored import Origin, StoredModel, match_tensors, wanted_tensors
from scops.formats.tensors import StoredTensor, reading

HF_PREFIX = "mtp."
# The parts around the layer, where a format has another name for them.
HF_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
GGUF_NAMES = {"norm": "shared_head_norm"}


def is_mtp_file(path: Path) -> bool:
    """Whether it is a GGUF with that block and none of the model's layers."""
    if not is_gguf(path):
        return False
    names = read_gguf(path).tensors
    has_layers = any(name.startswith("blk.0.") for name in names)
    return not has_layers and any(".nextn." in name for name in names)


def block_tensors(
    tensors: Mapping[str, StoredTensor], config: ModelConfig
) -> dict[str, StoredTensor]:
    """Those among a file's tensors that `load_mtp` would read."""
    prefixes = (HF_PREFIX, f"blk.{config.layers}.") if _may_have_block(config) else ()
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def load_mtp(model: LoadedModel, dtype: DTypeLike, file: Path | None = None) -> dict[str, Any]:
    """The parameters of a `PredictionBlock`, from the model's own files unless another is named."""
    config = model.config
    if not _may_have_block(config):
        raise UserError(
            f"{model.source} is a {config.architecture} model, which has no block for "
            "multi-token prediction: draft with ngram or with a smaller model"
        )
    origin = _in_file(file, config) if file else _beside(model)
    own = block_config(config)
    shapes = block_shapes(own)
    tensors: dict[str, Any] = dict(origin.untouched)
    spelling: Spelling
    with reading(origin.path):
        if origin.path.is_dir():
            spelling = config.family.hf
            wanted = wanted_tensors(own, spelling, _hf_name, shapes)
            tensors = with_stacks(tensors, wanted)
        else:
            spelling = config.family.gguf
            wanted = wanted_tensors(own, spelling, partial(_gguf_name, config=config), shapes)
            split_joined(tensors, wanted, spelling)
    stored = StoredModel(own, match_tensors(wanted, tensors, origin.path), spelling, None, origin)
    return stored.load(dtype)[0]


def _hf_name(path: ParamPath) -> str:
    return hf_name((HF_NAMES.get(path[0], path[0]), *path[1:]), HF_PREFIX)


def _gguf_name(path: ParamPath, config: ModelConfig) -> str:
    """The block is numbered as a layer after the model's last."""
    if path[0] == "layers_0":
        return gguf_name(path, config).replace("blk.0.", f"blk.{config.layers}.")
    return f"blk.{config.layers}.nextn.{GGUF_NAMES.get(path[0], path[0])}.weight"


def _beside(model: LoadedModel) -> Origin:
    """Among the tensors that loading left, or else in a GGUF named after the model's."""
    if origin := model.origin:
        if tensors := block_tensors(origin.untouched, model.config):
            return origin._replace(untouched=tensors)
        if (companion := origin.path.parent / f"mtp-{origin.path.name}").is_file():
            return _in_file(companion, model.config)
    raise UserError(
        f"{model.source} has no block for multi-token prediction. If that was published apart, "
        "name its mtp-*.gguf as the draft"
    )


def _in_file(path: Path, config: ModelConfig) -> Origin:
    """Its copies of the model's embedding and head are not read."""
    file = read_gguf(path)
    if not (tensors := block_tensors(file.tensors, config)):
        raise UserError(f"{path} holds no block for a model of {config.layers} layers")
    return Origin(path, file.metadata, tensors)


def _may_have_block(config: ModelConfig) -> bool:
    return HF_PREFIX in config.family.hf.unused
