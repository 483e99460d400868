"""A data file as bytes or text, however it was saved: gzipped or not, in any encoding."""

import codecs
import gzip
import hashlib
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from scops.errors import UserError
from scops.text.encoding import HEAD_BYTES, detect_encoding

LARGEST_PIPE = 1 << 30
GZIP = b"\x1f\x8b"
PARQUET = b"PAR1"
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz: unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}


@dataclass
class DataFile:
    path: Path
    given_encoding: str | None = None
    _held: bytes | None = None
    _raw: IO[bytes] | None = None

    def __post_init__(self) -> None:
        if self.given_encoding is not None:
            try:
                "a".encode(self.given_encoding)
            except (LookupError, ValueError):
                raise UserError(f"{self.given_encoding!r} is not a text encoding.") from None
            self.given_encoding = codecs.lookup(self.given_encoding).name

    def held_if_pipe(self) -> "DataFile":
        """A pipe can be read only once, so its bytes are kept."""
        if self.path.is_file():
            return self
        with self.open(unpack=False) as stream:
            blocks = iter(lambda: stream.read(HEAD_BYTES), b"")
            content = b"".join(itertools.islice(blocks, LARGEST_PIPE // HEAD_BYTES + 1))
        if len(content) > LARGEST_PIPE:
            raise UserError(f"{self.path} is a pipe of more than {LARGEST_PIPE >> 20} MiB.")
        return DataFile(self.path, self.given_encoding, content)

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

    @cached_property
    def is_parquet(self) -> bool:
        return self.suffix == ".parquet" or self.head().startswith(PARQUET)

    @cached_property
    def encoding(self) -> str:
        return "utf-8" if self.is_parquet else self.given_encoding or detect_encoding(self.head())

    def digest(self) -> str:
        with self.open(unpack=False) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    def is_binary(self) -> bool:
        nulls = self.head()[:8192].decode(self.encoding, "replace").count("\0")
        return nulls > 3 and not self.is_parquet  # Text may hold a stray one.

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[Any]:
        """The file's bytes. A failure to read them is the user's to mend."""
        try:
            with ExitStack() as stack:
                source = io.FileIO(self.path) if self._held is None else io.BytesIO(self._held)
                self._raw = raw = stack.enter_context(io.BufferedReader(source))
                is_packed = unpack and raw.peek(2).startswith(GZIP)
                yield stack.enter_context(gzip.open(raw)) if is_packed else raw
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot read {self.path}: {reason}") from error

    def preview(self) -> str:
        """The start of the text."""
        head = self.head()
        for magic, what in UNREADABLE.items():
            if head.startswith(magic):
                raise UserError(f"{self.path} is {what}.")
        if self.is_binary():
            raise UserError(f"{self.path} is a binary file, not text, JSON, CSV, TSV or Parquet.")
        return head.decode(self.encoding, "replace").removeprefix("\ufeff")

    @contextmanager
    def open_text(self, *, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """Less a byte-order mark. Bytes that do not decode become surrogates."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        newline = "" if keep_line_ends else None
        with self.open() as stream:
            yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
