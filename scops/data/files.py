"""A data file as bytes or text, however it was saved: gzipped or not, in any of the usual encodings."""

import codecs
import gzip
import hashlib
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from scops.errors import UserError

log = logging.getLogger(__name__)

HEAD_BYTES = 1 << 20  # what is looked at to tell a file's encoding and kind
GZIP, PARQUET = b"\x1f\x8b", b"PAR1"
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz: unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}
BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass
class DataFile:
    path: Path
    _raw: IO[bytes] | None = None

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def position(self) -> int:
        """Bytes read from the disk so far."""
        return self._raw.tell() if self._raw and not self._raw.closed else self.size

    def digest(self) -> str:
        with self.open(unpack=False) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    def is_binary(self) -> bool:
        head = self.head()
        return not head.startswith(PARQUET) and _encoding(head) is None

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[Any]:
        """The file's bytes. A failure to read them is the user's to mend."""
        try:
            with ExitStack() as stack:
                self._raw = raw = stack.enter_context(self.path.open("rb"))
                yield (
                    stack.enter_context(gzip.open(raw))
                    if unpack and raw.peek(2).startswith(GZIP)
                    else raw
                )
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise UserError(
                f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from error

    def preview(self) -> str:
        """The start of the text."""
        head = self.head()
        for magic, what in UNREADABLE.items():
            if head.startswith(magic):
                raise UserError(f"{self.path} is {what}.")
        if not (encoding := _encoding(head)):
            raise UserError(f"{self.path} is a binary file, not text, JSON, CSV, TSV or Parquet.")
        return head.decode(encoding, "replace")

    @contextmanager
    def open_text(self, *, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """The text, less a byte-order mark. Bytes that do not decode arrive as surrogates, for `first_invalid`."""
        encoding = _encoding(self.head())
        if encoding == "cp1252":
            log.warning(
                "%s is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.",
                self.path,
            )
        with self.open() as stream:
            yield io.TextIOWrapper(
                stream, encoding, "surrogateescape", newline="" if keep_line_ends else None
            )


def first_invalid(text: str) -> int | None:
    """The index of the first character that is not valid Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _encoding(head: bytes) -> str | None:
    """None for a binary file."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if (start := head[:8192]).count(0) > 3:  # Text may hold a stray one.
        even, odd = (
            start[::2].count(0),
            start[1::2].count(0),
        )  # In UTF-16, Latin letters have one zero byte each.
        if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 50:
            return "utf-16-le" if odd > even else "utf-16-be"
        return None
    # Excel's CSV on a Western Windows: scattered high bytes, none of which form UTF-8. Other scripts have long runs.
    whole_characters = head[:-3] if len(head) == HEAD_BYTES else head
    if not whole_characters.isascii() and head.decode("utf-8", "ignore").isascii():
        return "utf-8" if re.search(rb"[\x80-\xff]{4}", head) else "cp1252"
    return "utf-8"
