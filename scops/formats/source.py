"""From what the user named to a path on this machine, through the Hugging Face Hub if need be."""

import difflib
import re
from pathlib import Path

from scops.errors import UserError
from scops.formats.gguf.file import sibling_shards
from scops.formats.hf.model import CONFIG, INDEX, WEIGHTS, read_config, shard_names

HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<file>.+))?", re.ASCII)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DESCRIPTIONS = [
    CONFIG,
    INDEX,
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def canonical(source: str | Path) -> str:
    """A name for the same model from any working directory."""
    path = _local(source)
    return str(path.absolute() if path else source)


def locate(source: str | Path, *, weights: bool = True) -> Path:
    """A local path wins over a hub id. Without `weights`, a hub folder comes with its small files only."""
    if path := _local(source):
        return path
    match = HUB_SOURCE.fullmatch(str(source))
    if not match or (
        not match["file"]
        and match["repo"].lower().endswith(".gguf")
        and Path(source).parent.is_dir()
    ):
        raise UserError(f"{source} does not exist")
    if match["file"]:
        return _download_file(match["repo"], match["file"])
    try:
        return _download_folder(match["repo"], weights)
    except UserError as error:
        if not (path := Path(source)).parent.is_dir():
            raise
        near = difflib.get_close_matches(
            path.name, [other.name for other in path.parent.iterdir()], 1
        )
        hint = f" Did you mean {path.with_name(near[0])}?" if near else ""
        raise UserError(f"{source} does not exist.{hint} As a hub id: {error}") from None


def locate_adapter(source: str) -> Path:
    """Of a hub folder only the adapter is fetched: its base's config.json, or a merged copy, may lie beside it."""
    path = locate(source, weights=False)
    return _download(source, [ADAPTER_WEIGHTS]) if path.is_dir() and not _local(source) else path


def _local(source: str | Path) -> Path | None:
    if not str(source):
        raise UserError("no model was named")
    try:
        path = Path(source).expanduser()
        return path if path.exists() else None
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot open {source}: {error}") from None


def _download_file(repo: str, name: str) -> Path:
    path = _download(repo, sibling_shards(name)) / name
    if name.startswith("/") or ".." in Path(name).parts or not path.is_file():
        raise UserError(f"{repo} has no file {name}")
    return path


def _download_folder(repo: str, weights: bool) -> Path:
    folder = _download(repo, DESCRIPTIONS)
    if not weights or ((folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists()):
        return folder
    if not (folder / CONFIG).exists():
        raise UserError(
            f"{repo} has no {CONFIG}; to load one of its GGUF files, write {repo}:FILE.gguf"
        )
    read_config(folder)  # Refuse another architecture before its weights are downloaded.
    return _download(repo, shard_names(folder) if (folder / INDEX).exists() else [WEIGHTS])


def _download(repo: str, names: list[str]) -> Path:
    from scops.formats.hub import (
        download,  # The Hub's client is slow to import, and a local model does not need it.
    )

    return download(repo, names)
