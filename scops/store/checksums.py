"""Telling whether a folder's files are still those that were written."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file under the folder, by relative path."""
    return _checksums_of(folder, sorted(_files(folder)))


def find_damage(folder: Path, expected: Mapping[str, str]) -> str | None:
    """The first of the expected files that is missing or changed, in words."""
    if missing := expected.keys() - _files(folder):
        return f"{min(missing)} is missing"
    found = _checksums_of(folder, list(expected))
    changed = [name for name in expected if found[name] != expected[name]]
    return f"{changed[0]} does not match its checksum" if changed else None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _checksums_of(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(sha256, (folder / name for name in names)), strict=True))
