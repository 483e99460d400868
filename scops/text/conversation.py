"""The one reader of conversations, whether they come from a file, from Python or in a request."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scops.errors import UserError
from scops.text.remarks import Remarks
from scops.text.tools import Tool, read_calls, read_result, read_tools
from scops.text.values import (
    as_flag,
    as_list,
    as_object,
    as_text,
    is_blank,
    is_listed,
    normal_name,
    present,
    shown,
)

Message = dict[str, Any]

CALL_ROLES = ("function_call", "tool_call", "tool_calls")  # The message's text is the call.
ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": (
        "assistant",
        "gpt",
        "chatgpt",
        "bot",
        "chatbot",
        "bing",
        "model",
        "ai",
        *CALL_ROLES,
    ),
    "tool": (
        "tool",
        "function",
        "ipython",
        "observation",
        "tool_response",
        "tool_result",
        "function_response",
        "function_call_output",
    ),
}
ROLES = {name: role for role, names in ROLE_NAMES.items() for name in names}
REASONING = ("reasoning_content", "reasoning", "thinking")
CALLS = ("tool_calls", "function_call", "function_calls", "toolcalls")
TOOLS = ("tools", "functions", "available_tools")
TEMPLATE_KWARGS = ("documents", "enable_thinking", "reasoning_effort")  # read from the row too
# The flags that choose what is learned, each with the value that says "learn it".
WEIGHTS = ("weight", "loss_weight", "loss_scale")
FLAGS = {
    **dict.fromkeys((*WEIGHTS, "loss_mask", "step_loss_mask", "loss", "learn"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn"), True),
    "masked": False,
}
UNCLEAR_FLAGS = ("mask", "train_detail", "train_details")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
CONTENT = ("content", "value", "text")
PART_KINDS = {"reasoning": "thinking", "tool_call": "tool_use"}  # by Anthropic's names
# LLaMA-Factory lets the text of a call keep a thought and Qwen's tags.
THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
READ_FROM_MESSAGE = {"role", "content", *REASONING, *CALLS, *FLAGS}
READ_FROM_ROW = {"chat_template_kwargs", *TOOLS, *TEMPLATE_KWARGS, *FLAGS, *UNCLEAR_FLAGS, *MEDIA}


@dataclass(frozen=True)
class Conversation:
    """Each message has a `role`, text as its `content`, and whatever else a template may use."""

    messages: list[Message]
    tools: list[Tool] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    replies: list[int] = field(default_factory=list)  # the messages to learn
    # A table's column, unlike a message's own field, may be a mere note on the reply.
    has_reasoning_column: bool = False


def read_conversation(
    value: Any,
    *,
    tools: Any = None,
    template_kwargs: Mapping[str, Any] | None = None,
    remarks: Remarks | None = None,
) -> Conversation:
    """Read messages, or a row that has `messages`. A row's own tools and kwargs override these."""
    if not isinstance(value, Conversation):
        row = present(value, "a row") if isinstance(value, Mapping) else {"messages": value}
        own_remarks = Remarks()
        value = _read_row(row, remarks or own_remarks)
        own_remarks.show()
    return replace(
        value,
        tools=value.tools or read_tools(tools),
        template_kwargs=_checked_kwargs({**(template_kwargs or {}), **value.template_kwargs}),
    )


def is_message(value: Any, role: str | None = None) -> bool:
    """Whether it has a known role, or this one, in any spelling."""
    found = ROLES.get(_role_name(value)) if isinstance(value, Mapping) else None
    return found is not None and role in (None, found)


def shared_kwargs(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The template kwargs that all of these set alike."""
    first = each[0] if each else {}
    return {key: first[key] for key in first if all(one.get(key) == first[key] for one in each)}


def _read_row(row: dict[str, Any], remarks: Remarks) -> Conversation:
    items = as_list(row.get("messages"), "`messages` must be a list of messages")
    items = [_with_role(item, f"message {number}") for number, item in enumerate(items, 1)]
    if normal_name(row.get("mask")) == "user":  # NeMo's way to say that replies are learned
        del row["mask"]
    _refuse_unreadable(row, "the row", remarks)
    messages: list[Message] = []
    learned: list[bool] = []
    row_flags = _flags_by_message(row, items, remarks)
    for number, (item, flags) in enumerate(zip(items, row_flags, strict=True), 1):
        flags += present(item, "a message").items()
        for message in _messages(item, f"message {number}", remarks):
            is_learned = _is_learned(flags, message["role"], remarks)
            # ShareGPT gives a reply's text and each of its calls a message of their own.
            if messages and messages[-1]["role"] == "assistant" and _role_name(item) in CALL_ROLES:
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                messages[-1] = message | messages[-1] | {"tool_calls": calls}
                learned[-1] &= is_learned
            else:
                messages.append(message)
                learned.append(is_learned)

    kwargs = {name: row[name] for name in TEMPLATE_KWARGS if not is_blank(row.get(name))}
    if not is_blank(given := row.get("chat_template_kwargs")):
        given = as_object(given, "`chat_template_kwargs` must be an object")
        kwargs |= {name: value for name, value in given.items() if value is not None}
    spellings = [*map(row.get, TOOLS), kwargs.pop("tools", None)]
    tools = [tool for spelled in spellings for tool in read_tools(spelled) or ()]
    if tools and messages and "</tools>" in messages[0]["content"]:
        remarks.warn("the first message lists tools too, so the model sees them twice.")
    return Conversation(messages, tools or None, kwargs, _replies(messages, learned))


def _checked_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    if reserved := kwargs.keys() & {"messages", "add_generation_prompt", "tools"}:
        raise UserError(f"`chat_template_kwargs` cannot set `{min(reserved)}`.")
    if "enable_thinking" in kwargs:
        if (thinking := as_flag(kwargs["enable_thinking"])) is None:
            raise UserError("`enable_thinking` must be true or false.")
        kwargs["enable_thinking"] = thinking
    if "documents" in kwargs:
        kwargs["documents"] = as_list(kwargs["documents"], "`documents` must be a list")
    return kwargs


def _replies(messages: list[Message], learned: list[bool]) -> list[int]:
    """A reply to nothing is not learned: an opening greeting, or a row whose prompt is blank."""
    replies, asked = [], False
    for index, message in enumerate(messages):
        says_something = message["content"].strip() or message.keys() & {*CALLS, *REASONING}
        if says_something and message["role"] == "assistant" and asked and learned[index]:
            replies.append(index)
        asked |= bool(says_something) and message["role"] == "user"
    return replies


def _role_name(item: Any) -> str:
    fields = present(item, "a message")
    return normal_name(fields.get("role", fields.get("from"))).replace("-", "_")


def _with_role(item: Any, what: str) -> Any:
    """LangChain's messages, and the items of OpenAI's Responses, have a `type` in its place."""
    fields = present(item, what)
    if fields.keys() & {"role", "from"}:
        return item
    match kind := fields.pop("type", None):
        case "function_call":
            return {"role": kind, "content": fields}
        case "function_call_output":
            result = {"content": fields.get("output"), "tool_call_id": fields.get("call_id")}
            return {"role": kind, **result}
    return {"role": kind, **fields}


def _messages(item: Any, what: str, remarks: Remarks) -> Iterator[Message]:
    """One message, after any results that it holds as parts."""
    fields = present(item, what)
    written_role = fields.pop("role") if "role" in fields else fields.pop("from", None)
    if not isinstance(written_role, str):
        raise UserError(f"{what} has no `role`.")
    _refuse_unreadable(fields, what, remarks)
    role_name = _role_name(item)
    role = ROLES.get(role_name, written_role)  # The template may know a role of its own.
    content = next((fields.pop(key) for key in CONTENT if key in fields), None)
    content = content or fields.pop("refusal", content)
    calls = [call for key in CALLS for call in read_calls(fields.get(key), f"`{key}` of {what}")]
    thoughts = [as_text(fields[key], f"`{key}` of {what}") for key in REASONING if fields.get(key)]

    if role_name in CALL_ROLES:
        if isinstance(content, str) and (thought := THOUGHT.match(content)):
            thoughts.append(thought[1].strip())
            content = content[thought.end() :]
        if isinstance(content, str) and not TAGGED_CALL.sub("", content).strip():
            content = TAGGED_CALL.findall(content)
        calls += read_calls(content, f"the calls of {what}")
        content = "" if calls else None
    elif role != "tool" and isinstance(content, list | tuple):
        content, parts = _sorted_parts(content, what, remarks)
        calls += read_calls(parts["tool_use"], f"the calls of {what}")
        thoughts.append("".join(_thought(part, what) for part in parts["thinking"]))
        for part in parts["tool_result"]:
            if part.get("is_error"):
                remarks.warn("`is_error` is not read: the model sees only the result's text.")
            result = {"role": "tool", "content": read_result(part.get("content", ""), what)}
            yield result | {"tool_call_id": part.get("tool_use_id", "")}
        if parts["tool_result"] and not content:
            return
    thoughts = [thought for thought in thoughts if thought.strip()]
    returned_none = role == "tool" and "content" in item
    if content is None and not calls and not thoughts and not returned_none:
        raise UserError(f"{what} has no content.")
    if len(set(thoughts)) > 1:
        remarks.refuse(f"{what} has two different texts as its reasoning. Keep one.")

    read = read_result if role == "tool" else as_text
    message: Message = {"role": role, "content": "" if content is None else read(content, what)}
    others = fields.keys() - READ_FROM_MESSAGE
    message |= {name: value for name, value in item.items() if normal_name(name) in others}
    if thoughts:
        message["reasoning_content"] = thoughts[0]
    if calls:
        message["tool_calls"] = calls
    yield message


def _sorted_parts(
    parts: Any, what: str, remarks: Remarks
) -> tuple[list[Any], dict[str, list[Any]]]:
    """Anthropic's messages hold thinking, calls and results as parts, beside those of text."""
    rest: list[Any] = []
    by_type: dict[str, list[Any]] = {"thinking": [], "tool_use": [], "tool_result": []}
    for part in parts:
        fields = present(part, f"each part of {what}")
        if not _is_learned(list(fields.items()), "assistant", remarks):
            remarks.refuse(
                f"a part of {what} is masked, but a reply is learned whole or not at all."
            )
        # Gemini marks a thought with a flag.
        kind = "thinking" if fields.get("thought") is True else str(fields.get("type"))
        by_type.get(PART_KINDS.get(kind, kind), rest).append(part)
    return rest, by_type


def _thought(part: Mapping[str, Any], what: str) -> str:
    text = next((part[key] for key in (*REASONING, "text") if part.get(key)), "")
    return as_text(text, f"the thinking of {what}")


def _refuse_unreadable(fields: dict[str, Any], what: str, remarks: Remarks) -> None:
    for name in MEDIA:
        if not is_blank(fields.get(name)):
            remarks.refuse(f"{what} has `{name}`, and only text is read.")
    for name in UNCLEAR_FLAGS:
        if not is_blank(fields.get(name)):
            remarks.refuse(f"{what} has `{name}`. To leave a reply out, give it `weight: 0`.")


def _flags_by_message(
    row: dict[str, Any], items: list[Any], remarks: Remarks
) -> list[list[tuple[str, Any]]]:
    """A row's flag is one value, or a list with an entry for each message or for each reply."""
    flags: list[list[tuple[str, Any]]] = [[] for _ in items]
    for name in FLAGS:
        if is_blank(value := row.get(name)):
            continue
        remarks.corrected = True
        replies = [flags[at] for at, item in enumerate(items) if is_message(item, "assistant")]
        values = [value] * len(replies)
        if is_listed(value):
            values = as_list(value, f"`{name}` must be a list")
        if len(values) not in (len(items), len(replies)):
            remarks.refuse(f"`{name}` needs an entry for each message, or for each reply.")
            continue
        for own, entry in zip(flags if len(values) == len(items) else replies, values, strict=True):
            own.append((name, entry))
    return flags


def _is_learned(fields: list[tuple[str, Any]], role: str, remarks: Remarks) -> bool:
    is_learned = True
    for name, value in fields:
        if name not in FLAGS or is_blank(value):
            continue
        if (flag := as_flag(value)) is None:
            remarks.refuse(f"`{name}` is {shown(value)}, but a reply is learned (1) or not (0).")
        elif flag != FLAGS[name]:
            is_learned = False
            remarks.corrected |= name != "weight"
        elif role != "assistant":
            remarks.warn(f"`{name}` asks to learn a {role} message, but only replies are learned.")
    return is_learned
