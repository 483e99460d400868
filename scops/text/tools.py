"""Tools, calls and results, from the spellings of OpenAI, Anthropic, ShareGPT and Llama."""

import json
from collections.abc import Mapping
from typing import Any

from scops.errors import UserError
from scops.text.values import as_list, as_object, as_text, is_blank, unquoted

Tool = dict[str, Any]
ARGUMENT_NAMES = ("arguments", "parameters", "args", "params", "input")
ABOUT_A_CALL = {"name", "id", "call_id", "type", "index"}
SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema")


class QuotedArguments(dict[str, Any]):
    """Arguments that came as JSON in a string. Most templates want the object, a few the text."""

    text: str


class ObjectResult(str):
    """The JSON of a result that came as an object. Most templates want the text, a few `value`."""

    value: Any


def read_tools(value: Any) -> list[Tool] | None:
    """Definitions as `{"type": "function", "function": {...}}`, or None if there are none."""
    if is_blank(value):
        return None
    value = unquoted(value, "`tools` must be a list")
    if isinstance(value, Mapping):
        value = value.get("tools", [value])
    return [_tool(tool) for tool in as_list(value, "`tools` must be a list")] or None


def _tool(value: Any) -> Tool:
    tool = as_object(value, "each of `tools` must be an object")
    if "function" not in tool:
        tool = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
    written = as_object(tool["function"], "a tool's `function` must be an object")
    function = {"parameters" if key in SCHEMA_NAMES else key: written[key] for key in written}
    if not isinstance(function.get("name"), str):
        raise UserError("each of `tools` must have a `name`.")
    if isinstance(schema := function.get("parameters"), str):
        function["parameters"] = as_object(schema or {}, "a tool's `parameters` must be an object")
    return tool | {"function": function}


def read_calls(value: Any, what: str) -> list[Tool]:
    """Calls whose `arguments` are objects. One given without the `function` wrapper stays so."""
    if is_blank(value):
        return []
    value = unquoted(value, f"{what} must be a list")
    listed = [value] if isinstance(value, Mapping) else as_list(value, f"{what} must be a list")
    calls = [_less_nulls(call, f"each of {what} must be an object") for call in listed]
    return [
        call | {"function": _function(call["function"], what)}
        if "function" in call
        else _function(call, what)
        for call in calls
    ]


def _less_nulls(value: Any, demand: str) -> Tool:
    """A table gives each call the keys of all the others, as nulls."""
    return {key: item for key, item in as_object(value, demand).items() if item is not None}


def _function(value: Any, what: str) -> Tool:
    function = _less_nulls(value, f"each function in {what} must be an object")
    if not isinstance(function.get("name"), str):
        raise UserError(f"each of {what} must have a `name`.")
    key = next((key for key in ARGUMENT_NAMES if key in function), "arguments")
    if key not in function and (others := function.keys() - ABOUT_A_CALL):
        raise UserError(f"{what} has `{min(others)}`, but no `arguments`.")
    arguments = function.get(key) or {}
    if isinstance(text := arguments, str):
        arguments = QuotedArguments(as_object(text, f"the arguments in {what} must be an object"))
        arguments.text = text
    if key != "arguments":
        del function[key]
    return function | {"arguments": arguments}


def wrapped(call: Tool) -> Tool:
    """A call in OpenAI's form."""
    if "function" in call:
        return call | {"type": call.get("type", "function")}
    function = {"name": call["name"], "arguments": call["arguments"]}
    others = {key: value for key, value in call.items() if key not in (*function, "type")}
    return others | {"type": "function", "function": function}


def read_result(value: Any, what: str) -> str:
    is_parts = isinstance(value, list) and value and all(map(_is_part, value))
    if is_parts or not isinstance(value, list | dict):
        return as_text(value, what)
    result = ObjectResult(json.dumps(value, ensure_ascii=False, default=str))
    result.value = value
    return result


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in ("text", "image", "image_url")
