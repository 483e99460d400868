"""Where an export may go, and how it gets there whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scops.errors import UserError
from scops.store.checkpoints import flush
from scops.store.record import CHECKPOINTS, TOKENIZER, RunRecord, is_run

# A folder is a model or an adapter only while it has one of these.
CONFIGS = ("config.json", "adapter_config.json")
# What an earlier model leaves in a folder that a loader would read beside, or before, the new files.
STALE = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def is_gguf_name(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def base_locations(source: str) -> list[str]:
    """Where the weights under an adapter are: a LoRA run's base, and for anything else the model itself."""
    if (
        not is_run(Path(source))
        or not (record := RunRecord.read(Path(source))).lora
        or not record.base
    ):
        return [source]
    moved = [str((Path(source) / record.base.relative).resolve())] if record.base.relative else []
    return [path for path in moved if Path(path).exists()] + [record.base.source]


def check_destination(out: Path, *, force: bool, sources: Iterable[str] = ()) -> None:
    for part in out.resolve(), *out.resolve().parents:
        if part.name in (CHECKPOINTS, TOKENIZER) and is_run(part.parent):
            raise UserError(
                f"{part} belongs to a training run, which an export never changes; choose another name"
            )
    if not out.exists():
        return
    if any(Path(source).exists() and out.samefile(source) for source in sources):
        raise UserError(f"{out} is what the export is made from; choose another name")
    if not (out.is_file() if is_gguf_name(out) else out.is_dir()):
        raise UserError(
            f"{out} exists and is not a {'file' if is_gguf_name(out) else 'folder'}; choose another name"
        )
    if out.is_dir() and is_run(out):
        raise UserError(
            f"{out} is a training run, which an export never replaces; choose another name"
        )
    if not force and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists; pass --force to replace it")


@contextmanager
def staged(out: Path, *, force: bool) -> Iterator[Path]:
    """A path to write to, on the same file system. It becomes `out` if the block ends without an error."""
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    in_use = (
        target.is_dir()
    )  # It may be a mount point or the working folder, so it is filled, not swapped.
    with tempfile.TemporaryDirectory(
        ".partial", f"{target.name}.", target if in_use else target.parent
    ) as scratch:
        draft = Path(scratch, out.name or "draft")
        yield draft
        flush([*draft.iterdir(), draft] if draft.is_dir() else [draft])
        if in_use:
            _replace_files(draft, target)
        else:
            check_destination(out, force=force)  # Something else may have taken the name meanwhile.
            draft.replace(target)
    flush([target if in_use else target.parent])


def _replace_files(draft: Path, folder: Path) -> None:
    """The config goes first and returns last, so that a mixture of two models never loads. Other files stay."""
    for pattern in (*CONFIGS, *STALE):
        for path in folder.glob(pattern):
            path.unlink()
    for path in sorted(draft.iterdir(), key=lambda path: path.name in CONFIGS):
        path.replace(folder / path.name)
