"""Generation on text: prompts and conversations in, completions out."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from scops.data.prompts import read_prompt
from scops.errors import UserError
from scops.generation.engine import Engine
from scops.generation.replies import parse_reply
from scops.generation.row import Row
from scops.generation.sampling import Sampling
from scops.generation.text_stream import TextStream
from scops.text import Tokenizer
from scops.text.chat_format import START_OF_THOUGHT
from scops.text.conversation import Message, read_conversation
from scops.text.tools import Tool


class _Tokens(NamedTuple):
    ids: list[int]
    is_chat: bool  # A reply opens a text of its own; a continuation keeps its leading space.


class Prompt(_Tokens):
    """It unpacks as those two fields. The rest is what reading a reply takes."""

    tools: list[Tool] | None = None
    reply_start: str = ""  # as much of the reply as the prompt holds: a prefill, or "<think>"

    @classmethod
    def of(
        cls,
        source: object,
        tokenizer: Tokenizer,
        *,
        tools: object = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> "Prompt":
        """Text to continue, or a conversation to answer. Its own tools and kwargs come first."""
        read = read_prompt(source)
        if isinstance(read, str):
            if tools or template_kwargs:
                raise UserError("tools and thinking need a conversation, not a text to continue")
            return cls(tokenizer.encode_prompt(read), is_chat=False)
        conversation = read_conversation(read, tools=tools, template_kwargs=template_kwargs)
        prompt = cls(tokenizer.encode_prompt(conversation), is_chat=True)
        prompt.tools = conversation.tools
        prompt.reply_start = _reply_start(conversation.messages[-1], tokenizer.decode(prompt.ids))
        return prompt


def _reply_start(last: Message, prompt_text: str) -> str:
    prefill = last if last["role"] == "assistant" else {}
    if prefill.get("content"):
        return prefill["content"]
    if prefill.get("reasoning_content") or prompt_text.rstrip().endswith(START_OF_THOUGHT):
        return START_OF_THOUGHT + prefill.get("reasoning_content", "")
    return ""


@dataclass
class Completion:
    """`ids` runs through the stop token or stop string. `text` ends before it."""

    prompt_ids: list[int]
    seed: int
    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: Literal["stop", "length"] = "length"
    # These two count from the batch's start, compiling included.
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    tokens_per_second: float | None = None  # of steady decoding, if the row was long enough
    # A reply as the fields of a message. A continued text has only `content`, which is `text`.
    content: str = ""
    reasoning_content: str | None = None
    tool_calls: list[Tool] = field(default_factory=list)


def complete(
    engine: Engine,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    *,
    max_tokens: int,
    stops: Sequence[str] = (),
    on_text: Callable[[str], object] = lambda piece: None,
) -> list[Completion]:
    """Generate for the prompts as one batch. `on_text` gets each piece as soon as it is certain."""
    if "" in stops:
        raise UserError("a stop string cannot be empty")
    rows = []
    for prompt in prompts:
        mid_text = bool(prompt.reply_start) or not prompt.is_chat
        text = TextStream(tokenizer, stops, mid_text=mid_text, on_text=on_text)
        remaining = engine.remaining_after(prompt.ids, max_tokens)
        rows.append(Row(prompt.ids, remaining, tokenizer.stop_ids, text))
    start = time.perf_counter()
    list(engine.run(rows, sampling))
    return [
        _completion(prompt, row, sampling.seed + index, start)
        for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True))
    ]


def _completion(prompt: Prompt, row: Row, seed: int, start: float) -> Completion:
    assert row.text and row.finish_reason
    text = row.text.settled
    counts, times = zip(*row.arrivals, strict=True)
    # The second arrival waited for the decode loop to compile, and the last is cut short.
    rate = (counts[-2] - counts[1]) / (times[-2] - times[1]) if len(times) > 3 else None
    reply = parse_reply(prompt.reply_start + text, prompt.tools) if prompt.is_chat else None
    return Completion(
        prompt.ids,
        seed,
        row.ids,
        text,
        row.finish_reason,
        first_token_seconds=times[0] - start,
        seconds=times[-1] - start,
        tokens_per_second=rate,
        **(reply._asdict() if reply else {"content": text}),
    )
