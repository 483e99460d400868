"""How one chat template spells a conversation, found by rendering small stand-ins."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from scops.errors import UserError
from scops.text.conversation import REASONING, ROLE_NAMES, Conversation, Message
from scops.text.remarks import Remarks
from scops.text.template import render
from scops.text.thoughts import CHANNEL, split_thought, tags_in
from scops.text.tools import ObjectResult, Tool, wrapped
from scops.text.values import is_blank

# Message fields that a template may use, and that mean nothing to one that does not.
BOOKKEEPING = {"id", "tool_call_id", "timestamp", "metadata", "annotations", "prefix"}

QUESTION = "ScopsProbeQuestion"
ANSWER = "ScopsProbeAnswer"
RESULT = "ScopsProbeResult"
CALL_ID = "ScopsCall"  # Mistral's templates demand nine letters or digits.
ASKED: Message = {"role": "user", "content": QUESTION}


def _tool(name: str) -> Tool:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "", "parameters": parameters}
    return {"type": "function", "function": function}


def _call(name: str, arguments: Any) -> Tool:
    return wrapped({"id": CALL_ID, "name": name, "arguments": arguments})


def calling(arguments: Any) -> Message:
    """A reply that calls the tool "probe"."""
    return {"role": "assistant", "content": "", "tool_calls": [_call("probe", arguments)]}


def _tool_exchange(arguments: Any, result: Any) -> list[Message]:
    return [
        ASKED,
        calling(arguments),
        {"role": "tool", "content": result, "tool_call_id": CALL_ID, "name": "probe"},
    ]


class Layout(NamedTuple):
    """What a template writes around a reply, from the end of the text before it."""

    cue: str  # to ask for it
    addition: str  # what a prompt needs beyond the cue: a header, or an empty think block
    opening: str  # before the text of a finished reply
    closing: str | None  # after it; None if the template leaves replies out


class ChatFormat:
    """A template with fixed variables, for conversations that all have tools or all have none."""

    def __init__(
        self, source: str, variables: dict[str, Any], has_tools: bool, now: datetime | None
    ) -> None:
        self._source = source
        self.thoughts = tags_in(source)
        self._variables = variables
        self._probe_tools = [_tool("probe")] if has_tools else None
        self._now = now
        self._is_used: dict[tuple[str, str], bool] = {}
        self.layout = functools.cache(self._layout)
        self.mentions = functools.lru_cache(self._mentions)
        self._shown_marks = functools.lru_cache(self._find_marks)

    def render(
        self, messages: Sequence[Message], tools: list[Tool] | None, *, cue: bool = False
    ) -> str:
        return self._render([self._adapted(message) for message in messages], tools, cue)

    def prompt(self, messages: Sequence[Message], tools: list[Tool] | None) -> str:
        """The text that asks for a reply to `messages`."""
        after_tool = bool(messages) and messages[-1]["role"] == "tool"
        return self.render(messages, tools, cue=True) + self.layout(after_tool).addition

    @property
    def hides_thoughts(self) -> bool:
        """Whether a finished turn lacks the thought, even an empty one, that it was made with."""
        return self.thoughts == CHANNEL

    def thought_of(self, reply: Message) -> tuple[str, Message]:
        """A reply's reasoning as the model writes it, whatever its spelling, and the rest of it."""
        rest = _with_reasoning_apart(reply)
        reasoning = rest.pop("reasoning_content", "")
        return reasoning and self.thoughts.opened(reasoning) + self.thoughts.closing, rest

    def prefill(self, messages: Sequence[Message], tools: list[Tool] | None) -> str:
        """The text up to the end of the last message's own, for the model to continue."""
        *earlier, last = messages
        if "tool_calls" in last:
            raise UserError("the last message calls a tool. Add the tool's result, or remove it.")
        content, thoughts = last["content"], self.thoughts
        if not content and "reasoning_content" in last:
            content = thoughts.opened(last["reasoning_content"])
        elif self.hides_thoughts:
            thought, answer = self.thought_of(last)
            content = thought + answer["content"]
        if not content or thoughts.is_open(content) or self.hides_thoughts:
            prompt = self.prompt(earlier, tools)
            opened = thoughts.opened() if prompt.endswith(thoughts.opened()) else ""
            return prompt + content.removeprefix(opened)
        text = self.render([*earlier, last | {"content": f"{content}{ANSWER} "}], tools)
        start, found, rest = text.rpartition(ANSWER)
        if not found:
            raise UserError("the chat template leaves out the last message.")
        return start if rest.startswith(" ") else start.rstrip()  # as the template trims

    def turn(self, messages: Sequence[Message], after_tool: bool, *, cue: bool = False) -> str:
        """What the template writes for `messages` after a question, or after a tool's result."""
        if after_tool and self._writes_results:
            before, mark = _tool_exchange({}, RESULT), RESULT
        else:
            before, mark = [ASKED], QUESTION
        return self.render([*before, *messages], self._probe_tools, cue=cue).partition(mark)[2]

    def _layout(self, after_tool: bool) -> Layout:
        cue = answered = ""
        # A template may refuse the stand-ins, and yet render the prompts that it is made for.
        with contextlib.suppress(UserError):
            cue = self.turn([], after_tool, cue=True)
            answered = self.turn([{"role": "assistant", "content": ANSWER}], after_tool)
        opening, found, closing = answered.partition(ANSWER)
        unasked = opening.removeprefix(cue) if found and opening.startswith(cue) else ""
        header = unasked.partition(self.thoughts.start)[0]
        has_no_cue = header.strip() and cue == self.turn([], after_tool)
        addition = header if has_no_cue else ""
        if self._variables.get("enable_thinking") is False:
            if self.thoughts.end in unasked:
                addition = unasked
            elif self.thoughts.is_open(cue):
                addition = self.thoughts.closing
        return Layout(cue, addition, opening, closing if found else None)

    @functools.cached_property
    def preamble(self) -> str:
        """What stands before a first question, such as a system prompt of the template's own."""
        return self.render([ASKED], self._probe_tools, cue=True).partition(QUESTION)[0]

    @functools.cached_property
    def can_think(self) -> bool:
        """Whether `enable_thinking` means anything here."""
        cue, _, opening, _ = self.layout(False)
        return self.mentions("enable_thinking") or self.thoughts.start in cue + opening

    def standalone(self, defaults: Mapping[str, Any]) -> str:
        """The template, made to apply `defaults` and to write a missing header by itself."""
        source = self._source
        for name, value in defaults.items():
            if name.isidentifier() and self.mentions(name):
                setting = f"{{% set {name} = {_literal(value)} %}}"
                source = (
                    f"{{% if {name} is not defined %}}{setting}{{% endif %}}{{{{ '' }}}}{source}"
                )
        addition = self.layout(False).addition
        start, end = map(re.escape, (self.thoughts.start, self.thoughts.end))
        if header := re.split(f"\n?{end}|{start}", addition)[0]:
            source = source.removesuffix("\n")  # Jinja drops a template's last line end.
            source += f"{{{{ {_literal(header)} if add_generation_prompt else '' }}}}"
        return source

    def _render(self, messages: list[Message], tools: list[Tool] | None, cue: bool) -> str:
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": cue}
        return render(self._source, self._variables | variables, now=self._now)

    def _mentions(self, name: str, before: str = r"\b") -> bool:
        return bool(re.search(rf"{before}{re.escape(name)}\b", self._source))

    def _reads(self, field: str) -> bool:
        return self.mentions(field, before=r"(\.|\[['\"]|get\(['\"])")

    def _adapted(self, message: Message) -> Message:
        """In the spelling that this template reads."""
        is_moved = self.hides_thoughts and message["role"] == "assistant"
        message = _with_reasoning_apart(message) if is_moved else dict(message)
        if "reasoning_content" in message:
            name = next(filter(self._reads, REASONING), "reasoning_content")
            message[name] = message.pop("reasoning_content")
        if "tool_calls" in message:
            message["tool_calls"] = [self._adapted_call(call) for call in message["tool_calls"]]
        if isinstance(message["content"], ObjectResult) and self._takes_object_results:
            message["content"] = message["content"].value
        return message

    def _adapted_call(self, call: Tool) -> Tool:
        if not self._reads("function"):
            return call.get("function", call) if self._reads("arguments") else call
        call = wrapped(call)
        if self._takes_text_arguments:
            arguments = call["function"]["arguments"]
            text = getattr(arguments, "text", None) or json.dumps(arguments, ensure_ascii=False)
            call["function"] = call["function"] | {"arguments": text}
        return call

    def _probe_exchange(self, arguments: Any, result: Any) -> str:
        try:
            return self._render(_tool_exchange(arguments, result), self._probe_tools, True)
        except UserError:  # Failing on a stand-in is one of the answers.
            return ""

    @functools.cached_property
    def _takes_text_arguments(self) -> bool:
        arguments = {"key": ANSWER}
        as_object = self._probe_exchange(arguments, RESULT)
        is_garbled = ANSWER not in as_object or repr(arguments) in as_object
        return is_garbled and ANSWER in self._probe_exchange(json.dumps(arguments), RESULT)

    @functools.cached_property
    def _takes_object_results(self) -> bool:
        result = {"key": RESULT}
        text = self._probe_exchange("{}" if self._takes_text_arguments else {}, result)
        return RESULT in text and repr(result) not in text

    @functools.cached_property
    def _writes_results(self) -> bool:
        return RESULT in self._probe_exchange("{}" if self._takes_text_arguments else {}, RESULT)

    def check(self, conversation: Conversation, asked: int, remarks: Remarks) -> None:
        """Name all that the template would leave out, when it is given the `asked` messages."""
        self.check_roles(conversation.messages)
        for name in conversation.template_kwargs:
            if not (self.can_think if name == "enable_thinking" else self.mentions(name)):
                report = remarks.refuse if name == "documents" else remarks.warn
                report(f"this chat template makes no use of `{name}`.")

        complaints: dict[str, tuple[Callable[[str], None], str]] = {}

        def mark(what: str, *, matters: bool = True) -> str:
            text = f"ScopsMark{len(complaints)}x"
            complaints[text] = remarks.refuse if matters else remarks.warn, what
            return text

        tools = [_tool(mark("`tools`"))] if conversation.tools else None
        outline = list(_outline(conversation.messages[:asked], mark))
        shown = self._shown_marks(json.dumps([outline, tools], default=str))
        for text, (complain, what) in complaints.items():
            if text not in shown:
                complain(left_out(what))
        for name in self._unused_fields(conversation, asked):
            remarks.warn(f"this chat template makes no use of a message's `{name}`.")

    def check_roles(self, messages: list[Message]) -> None:
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role not in ROLE_NAMES and not self.mentions(role, before="['\"]"):
                raise UserError(
                    f'message {number} has the role "{role[:40]}", not system, user, assistant '
                    "or tool."
                )

    def _find_marks(self, outline: str) -> set[str]:
        return set(re.findall(r"ScopsMark\d+x", self.render(*json.loads(outline), cue=True)))

    def _unused_fields(self, conversation: Conversation, asked: int) -> Iterator[str]:
        """Each field is tried once for each role, in the first conversation that has it."""
        messages = conversation.messages[: asked + 1]
        for index, message in enumerate(messages):
            for name in _other_fields(message):
                if (key := (message["role"], name)) not in self._is_used:
                    without = {field: message[field] for field in message if field != name}
                    others = [*messages[:index], without, *messages[index + 1 :]]
                    texts = {self.render(each, conversation.tools) for each in (messages, others)}
                    self._is_used[key] = len(texts) > 1
                if not self._is_used[key]:
                    yield name


def _literal(value: Any) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _with_reasoning_apart(reply: Message) -> Message:
    thought, answer = split_thought(reply["content"])
    return ({"reasoning_content": thought} if thought else {}) | reply | {"content": answer}


def left_out(what: str) -> str:
    return f"this chat template would leave out {what}. Remove that, or use another template."


def _other_fields(message: Message) -> list[str]:
    known = {"role", "content", "tool_calls", *BOOKKEEPING}
    # A result's name repeats its call's. Templates drop earlier reasoning by design.
    known.add({"tool": "name", "assistant": "reasoning_content"}.get(message["role"], "role"))
    return [name for name, value in message.items() if name not in known and not is_blank(value)]


def _outline(messages: list[Message], mark: Callable[..., str]) -> Iterator[Message]:
    """With a mark in place of each text. Rows of one form share an outline, and so one trial."""
    for number, message in enumerate(messages, 1):
        outline = {name: message[name] for name in ("role", *_other_fields(message))}
        outline["content"] = ""
        if "tool_calls" in message:
            calls = message["tool_calls"]
            outline["tool_calls"] = [_call(mark("`tool_calls`"), {}) for _ in calls]
            if message["content"].strip():
                outline["content"] = mark("the `content` beside `tool_calls`", matters=False)
        elif message["content"].strip():
            outline["content"] = mark(f"message {number} ({message['role']})")
        if message["role"] == "tool":
            outline |= {"tool_call_id": CALL_ID, "name": "probe"}
        yield outline
