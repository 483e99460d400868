"""Grammars for replies, in llguidance's Lark: JSON under a schema, and calls of given tools."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from scops.errors import UserError
from scops.generation.calls import (
    START_OF_CALL,
    START_OF_GEMMA_CALL,
    Schema,
    forms_of,
    properties_of,
)
from scops.generation.gemma_rules import ANY_VALUE, ArgumentRules
from scops.generation.lark import json_rule, literal
from scops.generation.prompt import Prompt
from scops.text import Tokenizer
from scops.text.chat_format import calling
from scops.text.thoughts import Thoughts, tags_in
from scops.text.tools import Tool

type CallFormat = Literal["json", "xml", "bare", "gemma"]  # See calls.py.

MOST_SCHEMA_BYTES = 256 << 10  # of the schema and the tools together, as JSON
MOST_SCHEMA_DEPTH = 64  # objects and lists, one inside another
# What a bare text can keep to, which is how Qwen3.5 writes a string.
TEXT_KEYWORDS = {"type", "title", "description", "default", "examples"}


def reply_rules(
    tokenizer: Tokenizer,
    prompt: Prompt,
    json_schema: Mapping[str, Any] | None,
    tool_choice: str | Mapping[str, Any],
    parallel_calls: bool,
) -> str | None:
    """None if the reply is free. Where the model may think, it does so freely first."""
    tools = _chosen_tools(prompt.tools or [], tool_choice)
    is_strict = any(tool.get("strict") for tool in tools)
    is_forced = tool_choice not in ("auto", "none")
    if json_schema is None and not (is_forced or is_strict or (tools and not parallel_calls)):
        return None
    require_within_limits([json_schema, tools])

    thoughts = tags_in(tokenizer.chat_template or "")
    format = _call_format(tokenizer) if tools else "json"
    rules, answers = [_common(thoughts, format)], []
    if json_schema is not None:
        rules.append(f"value: {json_rule(json_schema)}")
        answers.append("GAP? value")
    if tools:
        rules += _call_rules(tools, format)
        may_talk = not is_forced and json_schema is None
        repeats = parallel_calls and not isinstance(tool_choice, Mapping)
        answers += _answers_with_calls(format, may_talk, repeats)
    may_think = prompt.may_think or prompt.reply_start.lstrip().startswith(thoughts.start)
    rules.append(f"start: {'thought? ' if may_think else ''}({' | '.join(answers)})")
    return "\n".join(rules)


def require_within_limits(schema: object) -> None:
    level = [schema]
    for _ in range(MOST_SCHEMA_DEPTH + 1):
        nested = (one for one in level if isinstance(one, Mapping | list | tuple))
        level = [x for one in nested for x in (one.values() if isinstance(one, Mapping) else one)]
        if len(level) > MOST_SCHEMA_BYTES:
            break
    try:
        is_too_large = level or len(literal(schema).encode()) > MOST_SCHEMA_BYTES
    except (TypeError, ValueError) as error:
        raise UserError(f"the schema is not JSON: {error}") from None
    if is_too_large:
        raise UserError(
            f"a schema may take {MOST_SCHEMA_BYTES >> 10} KiB and nest {MOST_SCHEMA_DEPTH} deep, "
            "and this one is larger"
        )


def _common(thoughts: Thoughts, format: CallFormat) -> str:
    """A lazy rule ends at its first match."""
    thought = re.escape(thoughts.start)
    call = START_OF_GEMMA_CALL if format == "gemma" else START_OF_CALL
    return rf"""
ANY: /(?s:.*)/
GAP: /[ \n]{{1,2}}/
TEXT: /(?s:.+)/ & ~/\s*{thought}(?s:.*)/
PROSE: TEXT & ~/\s*(<\|python_tag\|>|\[?\s*\{{)(?s:.*)/
thought[lazy]: /[ \n]{{0,2}}{thought}/ ANY "{thoughts.end}"
text_to_call[lazy]: (ANY & ~/\s*({thought}|<\|python_tag\|>|\[?\s*\{{)(?s:.*)/) "{call}"
text_value[lazy]: ANY "</parameter>"
"""


def _chosen_tools(tools: list[Tool], choice: str | Mapping[str, Any]) -> list[Tool]:
    """The functions that the reply may call."""
    functions = [tool["function"] for tool in tools]
    match choice:
        case "none":
            return []
        case "required" if not functions:
            raise UserError('tool_choice is "required", but there are no tools')
        case "auto" | "required":
            return functions
        case {"function": {"name": name}} | {"name": name}:
            if named := [function for function in functions if function["name"] == name]:
                return named
            raise UserError(f"tool_choice names {name!r}, which is not among the tools")
    raise UserError('tool_choice must be "auto", "none", "required" or {"name": ...}')


def _call_format(tokenizer: Tokenizer) -> CallFormat:
    written = tokenizer.chat_format(has_tools=True).turn([calling({})], after_tool=False)
    if re.search(r"<tool_call>\s*<function=probe>", written):
        return "xml"
    if re.search(r"<tool_call>\s*\{", written):
        return "json"
    if '{"name": "probe", "parameters":' in written:
        return "bare"
    if f"{START_OF_GEMMA_CALL}call:probe{{" in written:
        return "gemma"
    raise UserError(
        "a call can be enforced only in Gemma's, Qwen's or Llama's format, not this template's"
    )


def _answers_with_calls(format: CallFormat, may_talk: bool, repeats: bool) -> list[str]:
    if format == "bare":  # Llama's templates take one call in a turn.
        return ['GAP? "<|python_tag|>"? call', *(["PROSE?"] if may_talk else [])]
    tag, gap = (START_OF_GEMMA_CALL, "") if format == "gemma" else (START_OF_CALL, "\n")
    calls = f"call ({literal(gap + tag)} call)*" if repeats else "call"
    return [f"text_to_call {calls}", "PROSE?"] if may_talk else [f'GAP? "{tag}" {calls}']


def _call_rules(tools: list[Tool], format: CallFormat) -> list[str]:
    """`call` is what follows the opening tag."""
    calls = []
    rules = [ANY_VALUE] if format == "gemma" else []
    for index, tool in enumerate(tools):
        name, is_strict = tool["name"], bool(tool.get("strict"))
        parameters = tool.get("parameters") or {"additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise UserError(f"the parameters of {name} must be a JSON schema")
        arguments = json_rule({**parameters, "type": "object"}, is_lenient=not is_strict)
        if format == "bare":
            head, tail = f'{{"name": {literal(name)}, "parameters": ', "}"
        elif format == "json":
            head, tail = f'\n{{"name": {literal(name)}, "arguments": ', "}\n</tool_call>"
        elif format == "gemma":
            head, tail = f"call:{name}", "<tool_call|>"
            own = ArgumentRules(f"tool_{index}", dict(parameters), is_strict)
            arguments = own.start
            rules += own.rules
        else:
            head, tail = f"\n<function={name}>\n", "</function>\n</tool_call>"
            arguments = _xml_arguments(dict(parameters), is_strict)
        calls.append(f"{literal(head)} {arguments} {literal(tail)}")
    return [*rules, "call: " + "\n  | ".join(calls)]


def _xml_arguments(parameters: Schema, is_strict: bool) -> str:
    properties, required = properties_of(parameters)
    parts = []
    for key in properties:
        value = _xml_value(key, parameters, is_strict)
        part = f'({literal(f"<parameter={key}>\n")} {value} "\\n")'
        parts.append(part if key in required else f"{part}?")
    return " ".join(parts)


def _xml_value(key: str, parameters: Schema, is_strict: bool) -> str:
    """With its closing tag."""
    forms = forms_of(key, parameters)
    if any(form["type"] in ("string", None) and "const" not in form for form in forms):
        keywords = {name for form in forms for name in form} - TEXT_KEYWORDS - {"const"}
        if is_strict and keywords:
            raise UserError(
                f"this model writes a string without quotes, so `{min(keywords)}` cannot be "
                f"enforced on {key}: remove it, or `strict`"
            )
        return "text_value"
    definitions = {name: parameters[name] for name in ("$defs", "definitions") & parameters.keys()}
    choices = []
    for form in forms:
        if "const" in form:
            value = form["const"]
            choices.append(literal(value if isinstance(value, str) else literal(value)))
        elif form["type"] == "boolean":
            choices.append("/[Tt]rue|[Ff]alse/")
        elif form["type"] == "null":
            choices.append("/None|null/")
        else:
            choices.append(json_rule(form | definitions, is_lenient=not is_strict))
    return f'({" | ".join(choices)}) "\\n</parameter>"'
