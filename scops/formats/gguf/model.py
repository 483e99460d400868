"""A GGUF file as a model."""

from functools import partial

from scops.errors import UserError
from scops.formats.gguf.config import config_from_gguf
from scops.formats.gguf.file import GGUFFile
from scops.formats.gguf.layout import ROPE_FREQS, gguf_name
from scops.formats.gguf.tokenizer import tokenizer_from_gguf
from scops.formats.stored import StoredModel, match_tensors, wanted_tensors
from scops.text import Tokenizer


def open_gguf_model(file: GGUFFile) -> StoredModel:
    if str(file.metadata.get("general.type")) == "adapter":
        raise UserError(
            f"{file.path} is an adapter: name its base as the model, and pass this as --adapter"
        )
    try:
        config = config_from_gguf(file)
        wanted = wanted_tensors(config, config.family.gguf, partial(gguf_name, config=config))
    except ValueError as error:
        raise UserError(f"{file.path}: {error}") from None
    tensors = {name: tensor for name, tensor in file.tensors.items() if name != ROPE_FREQS}
    return StoredModel(config, match_tensors(wanted, tensors, file.path), config.family.gguf)


def open_gguf_tokenizer(file: GGUFFile) -> Tokenizer | None:
    try:
        return tokenizer_from_gguf(file.metadata)
    except ValueError as error:
        raise UserError(f"{file.path}: {error}") from None
