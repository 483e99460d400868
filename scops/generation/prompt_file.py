"""A file of prompts: one on each line, or JSON rows."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scops.data.files import DataFile
from scops.data.rows import json_rows
from scops.data.shapes import CONTEXT, NAMES, BrokenRow, Message, RowShapes
from scops.errors import UserError

OPENS_AN_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')


def read_prompts(path: Path) -> dict[str, str | list[Message]]:
    """Texts to continue and conversations to answer, in order, each under its place in the file."""
    prompts = {
        f"{path}:{line} (prompt {count})": row
        for count, (line, row) in enumerate(_rows(DataFile(path)), 1)
    }
    if not prompts:
        raise UserError(f"{path} holds no prompts")
    return prompts


def _rows(file: DataFile) -> Iterator[tuple[int, str | list[Message]]]:
    if OPENS_AN_OBJECT.match(file.preview()) or file.suffix in (".json", ".jsonl"):
        shapes = RowShapes({})
        for line, row in json_rows(file, shapes):
            try:
                yield line, _prompt(row, shapes)
            except BrokenRow as error:
                raise UserError(f"{file.path}:{line}: {error}") from None
    else:
        with file.open_text() as stream:
            yield from (
                (line, text.removesuffix("\n"))
                for line, text in enumerate(stream, 1)
                if text.strip()
            )


def _prompt(row: Any, shapes: RowShapes) -> str | list[Message]:
    """A row of training data serves too: it is asked for its last reply."""
    if isinstance(row, str):
        return row
    if isinstance(row, dict) and not shapes.match([name.lower() for name in row]):
        fields = {name.lower(): value for name, value in row.items()}
        if not (column := shapes.match([*fields, "response"])):
            raise BrokenRow(
                f'expected a "prompt" or "messages", but found {", ".join(row) or "no fields"}'
            )
        is_chat = (
            column["prompt"] != "prompt"
            or isinstance(fields["prompt"], list)
            or any(fields.get(name) for name in (*NAMES["system"], *CONTEXT))
        )
        row = fields | {"response": ""} if is_chat else {"text": fields["prompt"]}
    example = shapes.interpret(row)
    if isinstance(example, str):
        return example
    messages = example.messages
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise BrokenRow("the conversation has no message to answer")
    return messages
