"""From files, folders, globs and built-in names to a list of files in a fixed order."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from scops.data import builtin
from scops.data.files import DataFile
from scops.errors import UserError
from scops.store.record import belongs_to_a_run

log = logging.getLogger(__name__)

Source = str | Path | Sequence[str | Path]

ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


def find_files(
    source: Source, cache: Path, encoding: str | None = None, exclude: Sequence[Path] = ()
) -> list[DataFile]:
    """Folders and globs leave out the cache, and whatever is under `exclude`."""
    names = [source] if isinstance(source, str | Path) else source
    if not names:
        raise UserError("The list of data files is empty.")
    excluded = [folder.expanduser().resolve() for folder in (cache, *exclude)]
    files = []
    for name in map(str, names):
        if name.startswith(builtin.PREFIX):
            files.append(DataFile(builtin.locate(name, cache)))
        else:
            files += _expand(name, encoding, excluded)
    return files


def _expand(name: str, encoding: str | None, excluded: list[Path]) -> list[DataFile]:
    if not name:
        raise UserError("The name of a data file is empty.")
    path = Path(name).expanduser()
    # What is asked for by its own name is no accident.
    excluded = [folder for folder in excluded if not path.resolve().is_relative_to(folder)]
    # A name that exists is taken as it stands, so that `notes [draft].txt` is no pattern.
    matches = [path] if path.exists() else _glob(str(path), Path(), excluded)
    if not matches:
        raise UserError(
            f"No data at {name}: no such file or folder, and no file matches it as a pattern."
        )
    files = []
    for match in matches:
        files += _walk(match, encoding, excluded) if match.is_dir() else [DataFile(match, encoding)]
    if not files:
        raise UserError(f"No data files in {name}.")
    if special := [file.path for file in files if not file.path.is_file()]:
        raise UserError(
            f"{special[0]} is not a regular file. Data is read twice, so a pipe will not do."
        )
    # Once each: `corpus/**` matches a folder and its files, and two links may lead to one file.
    return list({file.path.resolve(): file for file in files}.values())


def _glob(pattern: str, folder: Path, excluded: list[Path]) -> list[Path]:
    """Unlike pathlib's, this glob leaves out hidden files, and those that a run wrote."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    paths = sorted(folder / name for name in names if not belongs_to_a_run(folder / name))
    return [path for path in paths if not any(map(path.resolve().is_relative_to, excluded))]


def _walk(folder: Path, encoding: str | None, excluded: list[Path]) -> list[DataFile]:
    """Every file under `folder`, less hidden ones and those that are plainly not data."""
    found: list[DataFile] = []
    skipped: list[str] = []
    for path in _glob("**", folder, excluded):
        file = DataFile(path, encoding)
        if path.is_file() and not ABOUT_THE_DATA.fullmatch(path.name) and not file.is_binary():
            found.append(file)
        elif not path.is_dir():
            skipped.append(str(path.relative_to(folder)))
    if skipped:
        names = ", ".join(skipped[:3]) + (", ..." if skipped[3:] else "")
        log.warning(
            "Left out %d binary or descriptive files in %s: %s", len(skipped), folder, names
        )
    return found
