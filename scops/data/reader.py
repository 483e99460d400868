"""Files of any kind as one stream of text pieces or conversations."""

import json
import logging
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from scops.data.files import DataFile, first_invalid
from scops.data.rows import DECODER, Rows, find_header, json_rows, parquet_rows, table_rows
from scops.data.shapes import BrokenRow, Conversation, RowShapes
from scops.errors import UserError

log = logging.getLogger(__name__)

PIECE = 16_384  # characters; long documents are cut into pieces, so that cores share them and memory stays small
# Every supported tokenizer ends a token between a letter and one of these, whatever follows.
BREAKS = " \n\r\t\u3002\uff0c"
LAST_BREAK = re.compile(rf".*[^\W_](?=[{BREAKS}])", re.DOTALL)
NOT_UNICODE = "the text is not valid Unicode. Save the file as UTF-8."
SECONDS_BETWEEN_UPDATES, SECONDS_BETWEEN_NOTICES = 0.1, 30  # on a terminal, and in a log

READERS = {
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
}


class Piece(NamedTuple):
    """A part of a document."""

    text: str
    first: bool
    last: bool


class Item(NamedTuple):
    place: str  # file:line
    value: Piece | Conversation


def read(
    files: Sequence[DataFile], shapes: RowShapes, task: str, *, verbatim: bool = False
) -> Generator[Item]:
    """All of one kind, with a progress bar. `verbatim` keeps a text file's line ends as they are."""
    first: Item | None = None
    done, total, console = 0, sum(file.size for file in files), Console(stderr=True)
    shown = noticed = time.monotonic()
    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task(task, total=total)
        for file in files:
            for item in _items(file, shapes, verbatim):
                first = first or item
                if type(item.value) is not type(first.value):
                    kinds = "text and conversations cannot be mixed"
                    raise UserError(
                        f"{item.place}: {kinds}, and {first.place} is of the other kind."
                    )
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
    if first is None:
        raise UserError(
            f"There is no text in {files[0].path}{' or the other files' if files[1:] else ''}."
        )


def _items(file: DataFile, shapes: RowShapes, verbatim: bool) -> Iterator[Item]:
    if not (reader := _row_reader(file, shapes)):
        yield from _plain_text(file, verbatim)
        return
    unread = None
    for line, row in reader(file, shapes):
        place = f"{file.path}:{line}"
        try:
            value = shapes.interpret(row)
        except BrokenRow as error:
            raise UserError(f"{place}: {error}") from None
        text = (
            value
            if isinstance(value, str)
            else json.dumps(value.messages, ensure_ascii=False, default=str)
        )
        if first_invalid(text) is not None:
            raise UserError(f"{place}: {NOT_UNICODE}")
        if isinstance(value, Conversation):
            if not unread and (unread := shapes.unread_prompt(row)):
                log.warning(
                    "%s: `%s` is not read. data.fields.prompt can name the field to read.",
                    place,
                    unread,
                )
            yield Item(place, value)
        elif value.strip():
            blocks = (value[start : start + PIECE] for start in range(0, len(value), PIECE))
            yield from (Item(place, piece) for piece in _pieces(blocks))


def _row_reader(file: DataFile, shapes: RowShapes) -> Callable[[DataFile, RowShapes], Rows] | None:
    """None for plain text. Content overrules the name wherever it is unmistakable."""
    if file.is_parquet:
        return parquet_rows
    preview = file.preview()
    if _starts_with_a_json_row(preview, shapes):
        return json_rows
    if file.suffix in READERS:
        return READERS[file.suffix]
    # Excel saves "Unicode text" as a tab-separated .txt. Prose can have a line "Text", but hardly two known names.
    header = find_header(preview, shapes)
    is_table = (
        header
        and (header.line == 1 or header.delimiter == "\t")
        and len(shapes.match(header.names) or ()) > 1
    )
    return table_rows if is_table else None


def _starts_with_a_json_row(preview: str, shapes: RowShapes) -> bool:
    if not (opening := re.match(r"\s*\[?\s*(?=\{)", preview)):
        return False
    try:
        row = DECODER.raw_decode(preview, opening.end())[0]
    except (ValueError, RecursionError):
        return False
    return shapes.match([name.lower() for name in row]) is not None


def _plain_text(file: DataFile, verbatim: bool) -> Iterator[Item]:
    line = 1
    with file.open_text(keep_line_ends=verbatim) as stream:
        for piece in _pieces(iter(lambda: stream.read(PIECE), "")):
            if (invalid := first_invalid(piece.text)) is not None:
                raise UserError(
                    f"{file.path}:{line + piece.text.count('\n', 0, invalid)}: {NOT_UNICODE}"
                )
            if piece.text.strip() or not (piece.first and piece.last):
                yield Item(f"{file.path}:{line}", piece)
            line += piece.text.count("\n")


def _pieces(blocks: Iterator[str]) -> Iterator[Piece]:
    """Cut one document where tokens end anyway. Only text with no such place for 16 blocks is cut blindly."""
    text, first = next(blocks, ""), True
    for block in blocks:
        if (cut := LAST_BREAK.match(text)) or len(text) >= 16 * PIECE:
            end = cut.end() if cut else len(text)
            yield Piece(text[:end], first, last=False)
            text, first = text[end:], False
        text += block
    yield Piece(text, first, last=True)
