"""Prompts: a file with one on each line, or rows of any shape that training reads."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scops.data.files import DataFile
from scops.data.rows import json_rows
from scops.data.shapes import CONTEXT, NAMES, RowShapes
from scops.errors import UserError
from scops.text.conversation import TEMPLATE_KWARGS, TOOLS, Conversation
from scops.text.encoding import name_unless_unicode
from scops.text.values import as_flag, is_blank, normal_name, present

OPENS_AN_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')
# Without one of these, a row's `prompt` is a text to continue.
OF_A_CHAT = {*NAMES["prompt"], *NAMES["system"], *CONTEXT, *TOOLS, *TEMPLATE_KWARGS} - {"prompt"}
OF_A_CHAT |= {"chat_template_kwargs", "history", "thinking"}


class PromptRow(NamedTuple):
    place: str
    row: Any  # as it was written
    prompt: str | Conversation  # a text to continue, or a conversation to answer


def read_prompts(path: Path, encoding: str | None = None) -> list[PromptRow]:
    """A row of training data serves too: it is asked for its last reply."""
    file = DataFile(path, encoding).held_if_pipe()
    name_unless_unicode(file.encoding, path)
    shapes = RowShapes({})
    prompts = []
    for count, (line, row) in enumerate(_rows(file, shapes), 1):
        shapes.remarks.place = f"{path}:{line}"
        try:
            prompt = _less_last_reply(_interpret(row, shapes), row)
        except UserError as error:
            raise UserError(f"{path}:{line}: {error}") from None
        prompts.append(PromptRow(f"{path}:{line} (prompt {count})", row, prompt))
    if not prompts:
        raise UserError(f"{path} holds no prompts")
    shapes.remarks.show()
    return prompts


def read_prompt(row: Any) -> str | Conversation:
    """A text, a list of messages or a row. A last message from the assistant stays."""
    shapes = RowShapes({})
    prompt = _interpret(row, shapes)
    shapes.remarks.show()
    return prompt


def _rows(file: DataFile, shapes: RowShapes) -> Iterator[tuple[int, Any]]:
    if OPENS_AN_OBJECT.match(file.preview()) or file.suffix in (".json", ".jsonl"):
        yield from json_rows(file, shapes)
        return
    with file.open_text() as stream:
        for line, text in enumerate(stream, 1):
            if text.strip():
                yield line, text.removesuffix("\n")


def _interpret(row: Any, shapes: RowShapes) -> str | Conversation:
    if isinstance(row, str | Conversation):
        return row
    if not isinstance(row, Mapping) or shapes.match([normal_name(name) for name in row]):
        return shapes.interpret(row)

    fields = present(row, "a row")
    if not shapes.match([*fields, "response"]):
        found = ", ".join(fields) or "no fields"
        raise UserError(f'expected a "prompt" or "messages", but found {found}')
    is_chat = any(not is_blank(fields.get(name)) for name in OF_A_CHAT)
    if not is_chat and not isinstance(fields.get("prompt", []), list | tuple):
        return shapes.interpret({"text": fields["prompt"]})
    return shapes.interpret(fields | {NAMES["response"][0]: []})


def _less_last_reply(prompt: str | Conversation, row: Any) -> str | Conversation:
    if isinstance(prompt, str):
        return prompt
    messages = prompt.messages
    if messages and messages[-1]["role"] == "assistant":
        asks_to_continue = isinstance(row, Mapping) and as_flag(row.get("continue_final_message"))
        if not asks_to_continue and not as_flag(messages[-1].get("prefix")):
            messages = messages[:-1]
    if not messages:
        raise UserError("the conversation has no message to answer")
    return dataclasses.replace(prompt, messages=messages, replies=[])
