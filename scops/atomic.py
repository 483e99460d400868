"""Writing a file or a folder so that it is whole or absent, even after a kill or a power cut."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"


@contextlib.contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """A path for a new file or folder, which becomes `target` if the block raises nothing.

    Earlier drafts are removed, so the caller must hold a lock.
    """
    remove_drafts(target)
    with draft_of(target) as draft:
        yield draft
        publish(draft, target)


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """An unused path with `target`'s name and file system. What is left there is removed."""
    with tempfile.TemporaryDirectory(PARTIAL, f"{target.name}.", target.parent) as scratch:
        yield Path(scratch, target.name)


def publish(draft: Path, target: Path) -> None:
    """Rename a finished file or folder. A file replaces a file; a folder needs a free name."""
    flush(*draft.rglob("*"), draft)
    draft.replace(target)
    flush(target.parent)


def remove_drafts(target: Path) -> None:
    """Remove what killed writers of `target` left. The caller's lock must keep live ones out."""
    for scratch in target.parent.glob(f"{glob.escape(target.name)}.*{PARTIAL}"):
        shutil.rmtree(scratch, ignore_errors=True)


def flush(*paths: Path) -> None:
    """Force files, or folders' lists of names, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
