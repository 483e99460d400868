"""Files of any kind as one stream of text pieces, conversations or pairs."""

import logging
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from scops.bars import progress_bar
from scops.data.files import DataFile
from scops.data.pairs import ChatPair, PairShapes, TextPair
from scops.data.rows import DECODER, Rows, find_header, json_rows, parquet_rows, table_rows
from scops.data.shapes import RowShapes
from scops.errors import UserError
from scops.text.conversation import Conversation, is_message
from scops.text.encoding import SURROGATE

log = logging.getLogger(__name__)

PIECE = 16_384  # characters; a document is cut up, so that cores share it and memory stays small
# Every supported tokenizer ends a token between a letter and one of these, whatever follows.
BREAKS = " \n\r\t\u3002\uff0c"
LAST_BREAK = re.compile(rf".*[^\W_](?=[{BREAKS}])", re.DOTALL)
NOT_UNICODE = "the text is not valid Unicode. Save the file as UTF-8, or set data.encoding."
SECONDS_BETWEEN_UPDATES, SECONDS_BETWEEN_NOTICES = 0.1, 30  # on a terminal, and in a log


class Piece(NamedTuple):
    """A part of a document."""

    text: str
    first: bool
    last: bool


class Item(NamedTuple):
    place: str  # file:line
    value: Piece | Conversation | ChatPair | TextPair


def read(
    files: Sequence[DataFile], shapes: RowShapes, task: str, *, verbatim: bool = False
) -> Generator[Item]:
    """All of one kind. `verbatim` keeps a text file's line ends as they are."""
    first: Item | None = None
    with closing(_with_progress(files, task, lambda file: _items(file, shapes, verbatim))) as items:
        for item in items:
            first = first or item
            if type(item.value) is not type(first.value):
                raise UserError(
                    f"{item.place}: text and conversations cannot be mixed in one source, and "
                    f"{first.place} is of the other kind. Give each kind an entry with a weight, "
                    "as in data.train=[{path: a, weight: 3}, {path: b, weight: 1}]."
                )
            yield item
    if first is None:
        others = " or the other files" if files[1:] else ""
        raise UserError(f"There is no text in {files[0].path}{others}.")


def _with_progress(
    files: Sequence[DataFile], task: str, items_of: Callable[[DataFile], Iterator[Item]]
) -> Generator[Item]:
    """A bar on a terminal, and now and then a line in a log."""
    progress = progress_bar(
        *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    )
    total = sum(file.size for file in files)
    bar = progress.add_task(task, total=total)
    done = 0
    shown = noticed = time.monotonic()
    with progress:
        for file in files:
            for item in items_of(file):
                yield item
                if (now := time.monotonic()) > shown + SECONDS_BETWEEN_UPDATES:
                    shown = now
                    progress.update(bar, completed=done + file.position)
                if progress.disable and now > noticed + SECONDS_BETWEEN_NOTICES:
                    noticed = now
                    log.info(
                        "%s: %.0f%% of %.0f MB", task, progress.tasks[0].percentage, total / 1e6
                    )
            done += file.size


def _items(file: DataFile, shapes: RowShapes, verbatim: bool) -> Iterator[Item]:
    if not (reader := _row_reader(file, shapes)):
        if isinstance(shapes, PairShapes):
            raise UserError(f"{file.path}:1: this is plain text, not rows with pairs of replies.")
        yield from _plain_text(file, verbatim)
        return
    for line, row in reader(file, shapes):
        place = f"{file.path}:{line}"
        with shapes.remarks.at(place):
            value = shapes.pair(row) if isinstance(shapes, PairShapes) else shapes.interpret(row)
            if not _is_unicode(value):
                raise UserError(NOT_UNICODE)
        if not isinstance(value, str):
            yield Item(place, value)
        elif value.strip():
            blocks = (value[start : start + PIECE] for start in range(0, len(value), PIECE))
            yield from (Item(place, piece) for piece in _pieces(blocks))


def _is_unicode(value: object) -> bool:
    if isinstance(value, str):
        return value.isascii() or not SURROGATE.search(value)
    if isinstance(value, Conversation | ChatPair | TextPair):
        value = vars(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return not isinstance(value, list) or all(map(_is_unicode, value))


def _row_reader(file: DataFile, shapes: RowShapes) -> Callable[[DataFile, RowShapes], Rows] | None:
    """None for plain text. Content overrules the name wherever it is unmistakable."""
    if file.is_parquet:
        return parquet_rows
    preview = file.preview()
    if file.suffix in (".jsonl", ".ndjson", ".json") or _starts_with_a_json_row(preview, shapes):
        return json_rows
    if file.suffix in (".csv", ".tsv"):
        return table_rows
    header = find_header(preview, shapes)
    # Prose has no line of two known names.
    return table_rows if header and header.is_placed and len(header.known) > 1 else None


def _starts_with_a_json_row(preview: str, shapes: RowShapes) -> bool:
    if not (opening := re.match(r"(\s*\[){0,2}\s*(?=\{)", preview)):
        return False
    try:
        row = DECODER.raw_decode(preview, opening.end())[0]
    except (ValueError, RecursionError):
        return False
    return is_message(row) or shapes.match(row) is not None


def _plain_text(file: DataFile, verbatim: bool) -> Iterator[Item]:
    line = 1
    with file.open_text(keep_line_ends=verbatim) as stream:
        for piece in _pieces(iter(lambda: stream.read(PIECE), "")):
            if invalid := SURROGATE.search(piece.text):
                line += piece.text.count("\n", 0, invalid.start())
                raise UserError(f"{file.path}:{line}: {NOT_UNICODE}")
            if piece.text.strip() or not (piece.first and piece.last):
                yield Item(f"{file.path}:{line}", piece)
            line += piece.text.count("\n")


def _pieces(blocks: Iterator[str]) -> Iterator[Piece]:
    """Cut a document where tokens end anyway, or blindly after 16 blocks with no such place."""
    text, first = next(blocks, ""), True
    for block in blocks:
        if (cut := LAST_BREAK.match(text)) or len(text) >= 16 * PIECE:
            end = cut.end() if cut else len(text)
            yield Piece(text[:end], first, last=False)
            text, first = text[end:], False
        text += block
    yield Piece(text, first, last=True)
