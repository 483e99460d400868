"""Folders that are built once, named after all that went into them, and either whole or absent."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from scops.data.files import DataFile
from scops.errors import UserError
from scops.runtime import cache_folder

log = logging.getLogger(__name__)

VERSION = 4  # Raise it whenever the same input would be read, tokenized or stored differently.
MANIFEST = "manifest.json"


def cache_root(configured: str | None) -> Path:
    return Path(configured).expanduser() if configured else cache_folder() / "data"


def key_of(kind: str, *ingredients: object) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps([VERSION, *ingredients], sort_keys=True).encode()).hexdigest()[:32]}"


def cached_from(
    files: Sequence[DataFile],
    root: Path,
    kind: str,
    settings: object,
    build: Callable[[Path], None],
) -> Path:
    """`cached`, keyed by the files' content: sizes and times survive an edit too easily."""

    def stamps() -> list[tuple[int, int]]:
        return [(file.size, file.path.stat().st_ctime_ns) for file in files]

    def build_unless_changed(folder: Path) -> None:
        build(folder)
        for file, then, now in zip(files, before, stamps(), strict=True):
            if then != now:
                raise UserError(
                    f"{file.path} changed while it was being read. Run again once it is complete."
                )

    before = stamps()
    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(lambda file: (file.suffix, file.digest()), files))
    return cached(root / key_of(kind, contents, settings), build_unless_changed)


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Fill `folder` with `build` unless it is already whole. Of several processes, one builds and the rest wait."""
    if _is_whole(folder):
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.info("Waiting for another process that is preparing the same data.")
            lock.acquire()
        try:
            if not _is_whole(folder):
                _rebuild(folder, partial, build)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.release()
    except OSError as error:
        reason = error.strerror or error
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {reason}. data.cache moves it."
        ) from error
    return folder


def _rebuild(folder: Path, partial: Path, build: Callable[[Path], None]) -> None:
    if folder.exists():
        log.warning("The data cache %s is damaged, and is prepared again.", folder)
        shutil.rmtree(folder)
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    build(partial)
    (partial / MANIFEST).write_text(json.dumps(_checksums(partial)))
    for path in (
        partial.iterdir()
    ):  # On the disk before the rename, or a power cut could leave a whole-looking folder.
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    partial.rename(folder)


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / MANIFEST).read_text()) == _checksums(folder)
    except (OSError, ValueError, UserError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    return {
        path.name: DataFile(path).digest() for path in folder.glob("[!.]*") if path.name != MANIFEST
    }
