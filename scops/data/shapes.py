"""What a row means: a document or a conversation, told by the names of its fields."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from scops.errors import UserError

Message = dict[str, Any]

# The names that each part of a row goes by, the preferred one first.
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "input"),
    "response": ("response", "output", "completion", "answer"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
}
SHAPES = (
    ("messages",),
    ("prompt", "response"),
    ("text",),
)  # Alpaca's rows have a `text` too, so it comes last.
CONTEXT = ("input", "context")  # the material that a prompt is about
HISTORY = "history"  # earlier turns, in a layout that differs from one data set to the next
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "tool": "tool",
}


class BrokenRow(Exception):
    """The reader adds the row's file and line."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    replies: list[int]  # the messages to learn


def normal_name(name: object) -> str:
    return str(name).strip("\ufeff \t\r\n\xa0").lower().replace(" ", "_")


class RowShapes:
    """The usual shapes, or the one that `data.fields` names."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        if unknown := fields.keys() - NAMES.keys():
            raise UserError(
                f"data.fields has no key {min(unknown)!r}. Its keys are {', '.join(NAMES)}."
            )
        self.fields = {part: normal_name(name) for part, name in fields.items()}
        self._names = NAMES | {part: (name,) for part, name in self.fields.items()}
        named = [shape for shape in SHAPES if self.fields.keys() & shape]
        if len(named) > 1:
            raise UserError(
                "data.fields must name one shape: text, or messages, or prompt and response."
            )
        self._shapes = named or SHAPES

    def match(self, columns: Collection[str]) -> dict[str, str] | None:
        """The column for each part of the first shape that fits."""
        found = {
            part: name
            for part, names in self._names.items()
            for name in reversed(names)
            if name in columns
        }
        for shape in self._shapes:
            if all(part in found for part in shape):
                return {part: found[part] for part in (*shape, "system") if part in found}
        return None

    def mismatch(self, columns: Collection[str]) -> str:
        shapes = (" and ".join(self._names[part][0] for part in shape) for shape in self._shapes)
        found = ", ".join(name[:40] for name in list(columns)[:12]) or "none"
        return f"expected the fields {', or '.join(shapes)}, but found {found}. data.fields can name others."

    def interpret(self, value: Any) -> str | Conversation:
        value = {"messages": value} if isinstance(value, list) else value
        row = _present(value, "a row")
        column = self.match(row)
        if not column or "system" in self.fields:
            names = [normal_name(name) for name in value]
            if not (named := self.match(names)):
                raise BrokenRow(self.mismatch(names))
            if not column:
                raise BrokenRow(
                    f"`{next(name for name in named.values() if name not in row)}` has no value."
                )
            if "system" not in named:
                raise BrokenRow(
                    f"there is no field `{self.fields['system']}`, which data.fields names."
                )
        if "text" in column:
            return _text(row[column["text"]], column["text"])
        if row.get("tools") not in (None, "", "[]", []):
            raise BrokenRow(
                "`tools` is not supported. Describe the tools in the system message, and remove the field."
            )

        if "messages" in column:
            given, learned = [], _messages(row[column["messages"]], column["messages"])
        else:
            given, learned = (
                self._prompt(row, column["prompt"]),
                _turns(row, column["response"], "assistant"),
            )
        system = _text(row[column["system"]], "system") if "system" in column else ""
        if system.strip() and not any(message["role"] == "system" for message in given + learned):
            given.insert(0, {"role": "system", "content": system})
        messages = given + learned
        # A reply to nothing is not learned: an opening greeting, or a row whose prompt is blank.
        asked = (
            index
            for index, turn in enumerate(messages)
            if turn["role"] == "user" and turn["content"].strip()
        )
        first = max(len(given), next(asked, len(messages)))
        replies = [index for index in range(first, len(messages)) if _is_reply(messages[index])]
        return Conversation([_less_weight(message) for message in messages], replies)

    def unread_prompt(self, value: Any) -> str | None:
        """A field of a row that looks like a part of its prompt, but is left out. A prompt that was named has none."""
        if not isinstance(value, dict) or "prompt" in self.fields:
            return None
        row = _present(value, "a row")
        if prompt := (self.match(row) or {}).get("prompt"):
            for name in (*NAMES["prompt"], HISTORY):
                if name not in CONTEXT and row.get(name) not in (None, "", "[]", [], row[prompt]):
                    return name
        return None

    def _prompt(self, row: dict[str, Any], name: str) -> list[Message]:
        messages = _turns(row, name, "user")
        if messages and not self.fields.keys() & {"prompt", "response"}:
            context = [_text(row[key], key) for key in CONTEXT if key in row and key != name]
            parts = [messages[-1]["content"], *context]
            messages[-1]["content"] = "\n\n".join(part for part in parts if part.strip())
        return messages


def _present(value: Any, what: str) -> dict[str, Any]:
    """The fields that have a value. Tables fill the others with null or NaN."""
    if not isinstance(value, dict):
        raise BrokenRow(f"{what} must be an object with named fields, not {_shown(value)}.")
    return {
        normal_name(name): item
        for name, item in value.items()
        if item is not None and not (isinstance(item, float) and math.isnan(item))
    }


def _text(value: Any, name: str) -> str:
    match value:
        case str():
            return value
        case bool():
            return json.dumps(value)
        case list() if all(isinstance(part, dict) for part in value):
            if kinds := [
                part.get("type") for part in value if not isinstance(part.get("text"), str)
            ]:
                raise BrokenRow(
                    f"`{name}` has a part of type {kinds[0]!r}, and only text can be trained on."
                )
            return "".join(part["text"] for part in value)
        case bytes():
            return value.decode(errors="surrogateescape")
        case list() | dict():
            raise BrokenRow(f"`{name}` must be text, not {_shown(value)}.")
    return str(value)  # a number or a date


def _turns(row: dict[str, Any], name: str, role: str) -> list[Message]:
    """A prompt or a completion: text, or else messages."""
    value = row[name]
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: Any, name: str) -> list[Message]:
    items = _parsed(value, list, f"`{name}` must be a list of messages")
    return [_message(item, f"message {number}") for number, item in enumerate(items, 1)]


def _parsed[T](value: Any, kind: type[T], demand: str) -> T:
    """A list or an object, which a table's cell holds as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise BrokenRow(f"{demand}, or JSON for one: {error}.") from error
    if not isinstance(value, kind):
        raise BrokenRow(f"{demand}, not {_shown(value)}.")
    return value


def _message(value: Any, what: str) -> Message:
    fields = _present(value, what)
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if normal_name(role) not in ROLES:
        raise BrokenRow(f"{what} has the role {_shown(role)}, not system, user, assistant or tool.")
    extras = {
        key: fields[key]
        for key in ("reasoning_content", "tool_calls", "tool_call_id")
        if fields.get(key)
    }
    if calls := _tool_calls(extras.pop("tool_calls", []), f"`tool_calls` of {what}"):
        extras["tool_calls"] = calls
    if content is None and not calls:
        raise BrokenRow(f"{what} has no content.")
    text = "" if content is None else _text(content, what)
    return {
        "role": ROLES[normal_name(role)],
        "content": text,
        "weight": fields.get("weight", 1),
        **extras,
    }


def _tool_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """OpenAI's form has the arguments as JSON in a string, which most templates would quote a second time."""
    listed = _parsed(value, list, f"{what} must be a list")
    calls = [_parsed(call, dict, f"each of {what} must be an object") for call in listed]
    for call in calls:
        function = call.get("function", call)
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = _parsed(
                arguments or {}, dict, f"the arguments in {what} must be an object"
            )
    return calls


def _is_reply(message: Message) -> bool:
    says_something = message["content"].strip() or "tool_calls" in message
    return (
        message["role"] == "assistant"
        and bool(says_something)
        and message.get("weight") not in (0, "0")
    )


def _less_weight(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, default=str, ensure_ascii=False)[:40]
