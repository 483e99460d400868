"""From what a config names (files, folders, globs, built-in names) to a list of files in a fixed order."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from scops.data import builtin
from scops.data.files import DataFile
from scops.errors import UserError

log = logging.getLogger(__name__)

Source = str | Path | Sequence[str | Path]

ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


def find_files(source: Source, cache: Path) -> list[DataFile]:
    names = [source] if isinstance(source, str | Path) else source
    if not names:
        raise UserError("The list of data files is empty.")
    return [DataFile(path) for name in names for path in _expand(str(name), cache)]


def _expand(name: str, cache: Path) -> list[Path]:
    if name.startswith(builtin.PREFIX):
        return [builtin.locate(name, cache)]
    if not name:
        raise UserError("The name of a data file is empty.")
    path = Path(name).expanduser()
    # A name that exists is taken as it stands, so that `notes [draft].txt` is no pattern.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UserError(
            f"No data at {name}: no such file or folder, and no file matches it as a pattern."
        )
    files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    if not files:
        raise UserError(f"No data files in {name}.")
    if special := [file for file in files if not file.is_file()]:
        raise UserError(
            f"{special[0]} is not a regular file. Data is read more than once, so a pipe will not do."
        )
    # Once each: `corpus/**` matches a folder and its files, and a link may lead to a file that is already there.
    return list({file.resolve(): file for file in files}.values())


def _walk(folder: Path) -> list[Path]:
    """Every file under `folder`, less hidden ones and those that are plainly not data."""
    found: list[Path] = []
    skipped: list[Path] = []
    for path in sorted(folder / name for name in glob.glob("**", root_dir=folder, recursive=True)):  # noqa: PTH207
        if not path.is_dir():
            is_data = (
                path.is_file()
                and not ABOUT_THE_DATA.fullmatch(path.name)
                and not DataFile(path).is_binary()
            )
            (found if is_data else skipped).append(path)
    if skipped:
        names = ", ".join(str(path.relative_to(folder)) for path in skipped[:3]) + (
            ", ..." if skipped[3:] else ""
        )
        log.warning(
            "Left out %d binary or descriptive files in %s: %s", len(skipped), folder, names
        )
    return found
