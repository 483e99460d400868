"""Folders that are built once, named after all that went into them, and either whole or absent."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from scops.atomic import atomically
from scops.data.files import DataFile
from scops.errors import UserError
from scops.runtime import cache_folder
from scops.store.checksums import sha256

log = logging.getLogger(__name__)

VERSION = 8  # Raise it whenever the same input would be read, tokenized or stored differently.
MANIFEST = "manifest.json"


def cache_root(configured: str | None) -> Path:
    return Path(configured).expanduser() if configured else cache_folder() / "data"


def key_of(kind: str, *ingredients: object) -> str:
    digest = hashlib.sha256(json.dumps([VERSION, *ingredients], sort_keys=True).encode())
    return f"{kind}-{digest.hexdigest()[:32]}"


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
        contents = list(pool.map(lambda file: (file.suffix, file.encoding, file.digest()), files))
    return cached(root / key_of(kind, contents, settings), build_unless_changed)


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Fill `folder` unless it is whole. Of several processes, one builds and the rest wait."""
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _acquire(FileLock(folder.with_suffix(".lock"))):
            if not _is_whole(folder):
                _rebuild(folder, build)
    except OSError as error:
        reason = error.strerror or error
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {reason}. data.cache moves it."
        ) from error
    return folder


def _acquire(lock: BaseFileLock) -> AbstractContextManager[object]:
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is preparing the same data.")
        return lock.acquire()


def _rebuild(folder: Path, build: Callable[[Path], None]) -> None:
    if folder.exists():
        log.warning("The data cache %s is damaged, and is prepared again.", folder)
        shutil.rmtree(folder)
    with atomically(folder) as draft:
        draft.mkdir()
        build(draft)
        (draft / MANIFEST).write_text(json.dumps(_checksums(draft)))


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / MANIFEST).read_text()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in folder.glob("[!.]*") if path.name != MANIFEST}
