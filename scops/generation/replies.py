"""A generated reply, split into its thinking, its text and its tool calls.

Qwen2.5, Qwen3  <tool_call>{"name": ..., "arguments": {...}}</tool_call>
Qwen3.5         <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
Llama 3         {"name": ..., "parameters": {...}} alone, or <|python_tag|>NAME.call(KEY="VALUE")
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from scops.errors import UserError
from scops.text.chat_format import END_OF_THOUGHT, START_OF_THOUGHT
from scops.text.tools import Tool, read_calls, wrapped

START_OF_CALL = "<tool_call>"
END_OF_CALL = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>(?=\s*</tool_call>)", re.DOTALL)
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
_BUILT_IN = re.compile(r"(\w+)\.call\((.*)\)", re.DOTALL)
_KEYWORD = re.compile(r'(\w+)="(.*?)"(?:, (?=\w+=")|\Z)', re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5 writes them
_SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
# What reading a call raises when the model has not kept to the format.
_MALFORMED = (ValueError, RecursionError, UserError)


class Reply(NamedTuple):
    content: str
    reasoning_content: str | None
    tool_calls: list[Tool]


def parse_reply(text: str, tools: Sequence[Tool] | None = None) -> Reply:
    """Nothing is dropped: a call that is malformed or cut off stays in `content`."""
    reasoning = None
    if text.lstrip().startswith(START_OF_THOUGHT):
        thought, _, text = text.lstrip().removeprefix(START_OF_THOUGHT).partition(END_OF_THOUGHT)
        reasoning = thought.strip() or None
        text = text.lstrip("\n")
    offered = {tool["function"]["name"]: tool["function"] for tool in tools or ()}
    try:
        return Reply("", reasoning, _llama_calls(text.strip(), offered))
    except _MALFORMED:
        content, calls = _tagged_calls(text, offered)
        return Reply(content.strip() if calls else content, reasoning, calls)


def _llama_calls(text: str, offered: dict[str, Tool]) -> list[Tool]:
    is_tagged = text.startswith(PYTHON_TAG)
    text = text.removeprefix(PYTHON_TAG)
    if is_tagged and (found := _BUILT_IN.fullmatch(text)):
        return [wrapped({"name": found[1], "arguments": _pairs(_KEYWORD, found[2])})]
    calls, rest = _json_calls(text)
    while rest:
        more, rest = _json_calls(rest.removeprefix(";").lstrip())
        calls += more
    if not is_tagged and any(call["function"]["name"] not in offered for call in calls):
        raise ValueError("an answer in JSON, which happens to have a name")
    return calls


def _tagged_calls(text: str, offered: dict[str, Tool]) -> tuple[str, list[Tool]]:
    """The text around the calls, and the calls."""
    content = ""
    calls: list[Tool] = []
    while START_OF_CALL in text:
        before, _, text = text.partition(START_OF_CALL)
        try:
            found, text = _tagged_call(text.lstrip(), offered)
        except _MALFORMED:
            content += before + START_OF_CALL
        else:
            content += before
            calls += found
    return content + text, calls


def _tagged_call(text: str, offered: dict[str, Tool]) -> tuple[list[Tool], str]:
    """The call that opens `text`, and what follows its closing tag."""
    if found := _FUNCTION.match(text):
        name = found[1]
        schemas = _field(_field(offered.get(name), "parameters"), "properties")
        texts = _pairs(_PARAMETER, found[2].strip())
        arguments = {key: _typed(value, _field(schemas, key)) for key, value in texts.items()}
        calls = [wrapped({"name": name, "arguments": arguments})]
        rest = text[found.end() :].lstrip()
    else:
        calls, rest = _json_calls(text)
    if not rest.startswith(END_OF_CALL):
        raise ValueError("the call is not closed")
    return calls, rest.removeprefix(END_OF_CALL)


def _json_calls(text: str) -> tuple[list[Tool], str]:
    """The call or list of calls that opens `text`, and what follows."""
    value, end = _JSON.raw_decode(text)
    calls = [wrapped(call) for call in read_calls(value, "a reply")]
    if not calls or not all(isinstance(call["function"]["arguments"], dict) for call in calls):
        raise ValueError("a call's arguments are an object")
    for call in calls:
        call["function"]["arguments"] = dict(call["function"]["arguments"])
    return calls, text[end:].lstrip()


def _pairs(pattern: re.Pattern[str], text: str) -> dict[str, str]:
    if pattern.sub("", text):
        raise ValueError("something other than arguments")
    return dict(pattern.findall(text))


def _typed(text: str, schema: Any) -> Any:
    """Qwen3.5 writes 7 and "7" alike, so only the tool's schema can tell them apart."""
    try:
        value = _JSON.decode(_PYTHON_CONSTANTS.get(text, text))
    except _MALFORMED:
        return text
    if isinstance(value, str):  # The quotes are part of it.
        return text
    allowed = _allowed_types(schema)
    return text if "string" in allowed and not allowed & _SCHEMA_TYPES[type(value)] else value


def _allowed_types(schema: Any) -> set[str]:
    named = _field(schema, "type") or []
    allowed = set(map(str, named if isinstance(named, list) else [named]))
    if any(isinstance(choice, str) for choice in _field(schema, "enum") or ()):
        allowed.add("string")
    choices = _field(schema, "anyOf") or _field(schema, "oneOf") or ()
    return allowed.union(*map(_allowed_types, choices))


def _field(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


# It is not strict, because models write line ends inside strings.
_JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)
