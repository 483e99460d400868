"""Rows to answer and reward: a prompt, and whatever else the reward functions need to judge it."""

import dataclasses
import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from scops.config import DataConfig
from scops.data.cache import cache_root
from scops.data.files import DataFile
from scops.data.rows import json_rows, parquet_rows, table_rows
from scops.data.shapes import BESIDE_A_PROMPT, NAMES, RowShapes, has_value
from scops.data.sources import find_files
from scops.errors import UserError
from scops.text.conversation import Conversation
from scops.text.encoding import name_unless_unicode
from scops.text.values import as_flag, as_text, is_blank, normal_name, present

logger = logging.getLogger(__name__)

ANSWERS = ("answer", "solution", "ground_truth", *NAMES["response"])


@dataclass(frozen=True)
class Problem:
    place: str  # file:line
    prompt: str | Conversation
    columns: dict[str, Any]  # the row as it is, and its `answer` by that name too

    @cached_property
    def identity(self) -> str:
        """What the model is asked. Copies share it, whatever their other columns."""
        prompt = self.prompt
        if isinstance(prompt, str):
            return json.dumps(prompt)
        return json.dumps([prompt.messages, prompt.tools, prompt.template_kwargs], default=str)


type BySource = dict[str, list[Problem]]  # in the order of the config's


def open_problems(config: DataConfig, exclude: Sequence[Path] = ()) -> tuple[BySource, BySource]:
    """For training and for validation, whatever the seed. No held-out prompt is trained on."""

    def read(source: str | Sequence[str]) -> list[Problem]:
        files = find_files(source, cache_root(config.cache), config.encoding, exclude)
        return read_problems(files, config.fields)

    listed = {source.path: read(source.path) for source in config.sources}
    if len(listed) < len(config.sources):
        raise UserError("data.train lists a source twice; give it one weight.")
    listed = listed or {"data.train": read(config.paths)}
    if config.valid:
        valid = {"data.valid": read(config.valid)}
    else:
        valid = {name: _held_out(listed[name], config.valid_fraction) for name in listed}

    held_out = {one.identity for problems in valid.values() for one in problems}
    train = {name: [one for one in listed[name] if one.identity not in held_out] for name in listed}
    for name in train:
        if not train[name]:
            raise UserError(f"Every prompt of {name} is held out for validation.")
        if config.valid and (copies := len(listed[name]) - len(train[name])):
            logger.warning("%d rows of %s are in data.valid too, and are left out.", copies, name)
    if config.valid_fraction and not held_out:
        logger.info("The data is too small to hold any out. data.valid can name some.")
    return train, {name: valid[name] for name in valid if valid[name]}


def _held_out(problems: list[Problem], fraction: float) -> list[Problem]:
    distinct = list({problem.identity: problem for problem in problems}.values())
    order = np.random.RandomState(0).permutation(len(distinct))
    return [distinct[index] for index in order[: int(len(distinct) * fraction)]]


class _Prompts(RowShapes):
    """Finds rows that have a prompt, and has the readers keep all of their columns."""

    def parts(self, columns: Collection[str]) -> dict[str, str]:
        """The columns of the prompt or messages, and of the system prompt."""
        found = super().match([*columns, self.fields.get("response", "response")]) or {}
        return {part: name for part, name in found.items() if part not in ("response", "text")}

    def match(self, columns: Collection[str]) -> dict[str, str] | None:
        if not self.parts(columns).keys() - {"system"}:
            return None
        return {name: name for name in map(normal_name, columns) if name}

    def mismatch(self, columns: Collection[str]) -> str:
        found = ", ".join(name[:40] for name in list(columns)[:12]) or "none"
        return f"expected a `prompt`, a `question` or `messages`, but found the fields {found}."


def read_problems(
    files: Sequence[DataFile], fields: Mapping[str, str] | None = None
) -> list[Problem]:
    """`fields` names the columns of the prompt or messages, and of the response: the answer."""
    shapes = _Prompts(fields or {})
    problems = []
    for file in files:
        name_unless_unicode(file.encoding, file.path)
        for line, row in _rows(file, shapes):
            place = f"{file.path}:{line}"
            with shapes.remarks.at(place):
                problems.append(_problem(place, row, shapes))
    if not problems:
        raise UserError(f"There are no prompts in {', '.join(str(file.path) for file in files)}.")
    shapes.remarks.show()
    return problems


def _rows(file: DataFile, shapes: RowShapes) -> Iterator[tuple[int, Any]]:
    if file.is_parquet:
        return parquet_rows(file, shapes)
    return (table_rows if file.suffix in (".csv", ".tsv") else json_rows)(file, shapes)


def _problem(place: str, value: Any, shapes: _Prompts) -> Problem:
    columns = {"messages": value} if isinstance(value, list) else value
    row = present(columns, "a row")
    if not shapes.match(row):
        raise UserError(shapes.mismatch(row))
    prompt = _prompt(row, shapes)
    names = [shapes.fields["response"]] if "response" in shapes.fields else ANSWERS
    answers = [row[name] for name in names if not is_blank(row.get(name))]

    # A conversation for SFT is asked for its last reply. As in TRL, a `prompt` is continued.
    if isinstance(prompt, Conversation) and prompt.messages and "messages" in shapes.parts(row):
        *earlier, last = prompt.messages
        is_prefill = as_flag(last.get("prefix")) or as_flag(row.get("continue_final_message"))
        if last["role"] == "assistant" and not is_prefill:
            prompt = dataclasses.replace(prompt, messages=earlier)
            answers.append(last["content"])
    return Problem(place, prompt, columns | ({"answer": answers[0]} if answers else {}))


def _prompt(row: dict[str, Any], shapes: _Prompts) -> str | Conversation:
    parts = shapes.parts(row)
    name = parts.get("messages") or parts["prompt"]
    if is_blank(row[name]):
        raise UserError(f"`{name}` is empty.")
    # No other column reaches the model.
    beside = BESIDE_A_PROMPT & row.keys() - set(parts.values()) - shapes.passed_over
    fields = {name: row[name] for name in beside}
    fields |= {part: row[name] for part, name in parts.items()}
    is_alone = not any(has_value(name, fields[name]) for name in fields.keys() - {"prompt"})
    if name == "prompt" and is_alone and not isinstance(row[name], list | dict):
        return as_text(row[name], "`prompt`")
    no_reply: dict[str, Any] = {"response": []} if "prompt" in parts else {}
    conversation = RowShapes({}, shapes.remarks).interpret(fields | no_reply)
    assert isinstance(conversation, Conversation)
    return dataclasses.replace(conversation, replies=[])
