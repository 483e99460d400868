"""Checkpoints on disk: written by orbax under a passing name, then sealed with checksums and renamed.

orbax alone loads a flipped bit without a word and takes a truncated step for a whole one. Here a folder whose name
is a number was whole once, and is checked against its `checksums.json` before it is read.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

logger = logging.getLogger(__name__)

CHECKSUMS = "checksums.json"
PROGRESS = "progress.json"
PARTIAL = ".partial"


@dataclass(frozen=True)
class Checkpoint:
    """A folder with the orbax trees `weights` and `optimizer`."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    @property
    def progress(self) -> dict[str, int]:
        return json.loads((self.path / PROGRESS).read_bytes())

    @property
    def fingerprint(self) -> str:
        return _sha256(self.path / CHECKSUMS)

    def damage(self, *, weights_only: bool = False) -> str | None:
        """What is wrong with its files, or None."""
        try:
            expected = json.loads((self.path / CHECKSUMS).read_bytes())
        except (FileNotFoundError, ValueError):
            expected = None
        if not isinstance(expected, dict) or PROGRESS not in expected:
            return f"{CHECKSUMS} is missing or unreadable"
        needed = {
            name: sha
            for name, sha in expected.items()
            if not (weights_only and name.startswith("optimizer/"))
        }
        return find_damage(self.path, needed)

    def restore(self, trees: Mapping[str, Any]) -> dict[str, Any]:
        """Read the named trees onto the shardings that the given shapes carry."""
        return _orbax().load_checkpointables(self.path.absolute(), dict(trees))

    def host_weights(self) -> dict[str, Any]:
        """The weights as NumPy arrays, whatever devices they were saved from."""
        stored = _orbax().metadata(self.path.absolute(), checkpointable_name="weights").metadata
        return self.restore(
            {"weights": jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), stored)}
        )["weights"]


@dataclass(frozen=True)
class CheckpointStore:
    """A run's `checkpoints` folder."""

    path: Path

    def all(self) -> list[Checkpoint]:
        """Oldest first, unchecked."""
        found = (
            Checkpoint(path)
            for path in self.path.glob("*")
            if path.name.isdecimal() and path.is_dir()
        )
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / str(step))

    def latest(self, *, weights_only: bool = False) -> Checkpoint | None:
        """The newest sound checkpoint. Newer, damaged ones are reported and set aside."""
        for checkpoint in reversed(self.all()):
            if (damage := checkpoint.damage(weights_only=weights_only)) is None:
                return checkpoint
            names = (
                checkpoint.path.with_suffix(f".damaged-{number}") for number in itertools.count(1)
            )
            fate = "passed over"
            with contextlib.suppress(OSError):  # A run on a read-only disk still opens.
                fate = f"set aside as {checkpoint.path.rename(next(n for n in names if not n.exists())).name}"
            logger.warning(
                "The checkpoint %s is damaged (%s), and was %s.", checkpoint.path, damage, fate
            )
        return None

    def start_saving(
        self, step: int, trees: Mapping[str, Any], progress: Mapping[str, int]
    ) -> Callable[[], None]:
        """Copy the trees off the device. The returned function, safe on any thread, finishes the checkpoint.

        Of several processes each writes its own shards, and the first seals the whole.
        """
        partial = self.path.absolute() / f"{step}{PARTIAL}"
        writing = _orbax().save_checkpointables_async(partial, dict(trees))

        def finish() -> None:
            writing.result()
            if jax.process_index():
                return
            (partial / PROGRESS).write_text(json.dumps(progress))
            (partial / CHECKSUMS).write_text(json.dumps(checksums(partial), indent=1))
            flush([*partial.rglob("*"), partial])
            partial.rename(partial.with_suffix(""))
            flush([self.path])

        return finish

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep`, and whatever an interrupted save left."""
        for leftover in self.path.glob(f"*{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for old in self.all()[
            :-keep
        ]:  # Renamed first, so that a half-removed one is not taken for damaged.
            shutil.rmtree(old.path.rename(old.path.with_suffix(PARTIAL)), ignore_errors=True)


def checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file under the folder, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        names = (path.relative_to(folder).as_posix() for path in files)
        return dict(zip(names, pool.map(_sha256, files), strict=True))


def find_damage(folder: Path, expected: Mapping[str, str]) -> str | None:
    """The first of the expected files that is missing or changed, in words."""
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    if missing := sorted(expected.keys() - present):
        return f"{missing[0]} is missing"
    with ThreadPoolExecutor() as pool:
        found = zip(expected, pool.map(_sha256, (folder / name for name in expected)), strict=True)
        return next(
            (f"{name} does not match its checksum" for name, sha in found if sha != expected[name]),
            None,
        )


def flush(paths: Iterable[Path]) -> None:
    """Force files and folders to the disk, so that a rename after it survives a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _orbax() -> Any:
    from orbax.checkpoint import v1  # Slow to import, and most kinds of model never need it.

    return v1
