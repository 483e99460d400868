"""Models on disk: Hugging Face folders, GGUF files and run folders."""

from scops.formats.dtypes import resolve_dtype
from scops.formats.load import load_model, load_tokenizer
from scops.formats.loaded import LoadedModel

__all__ = ["LoadedModel", "load_model", "load_tokenizer", "resolve_dtype"]
