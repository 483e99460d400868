"""Generation on text: prompts and conversations in, completions out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scops.errors import UserError
from scops.generation.engine import Engine
from scops.generation.sampling import Sampling
from scops.generation.text_stream import TextStream
from scops.text.tokenizer import Message, Tokenizer


class Prompt(NamedTuple):
    ids: list[int]
    is_chat: bool  # A reply opens a text of its own; a continuation keeps its leading space.

    @classmethod
    def of(cls, source: str | Sequence[Message], tokenizer: Tokenizer) -> "Prompt":
        """Text to continue, or a conversation to answer."""
        if isinstance(source, str):
            return cls(tokenizer.encode(source), is_chat=False)
        return cls(tokenizer.encode_chat(source, add_generation_prompt=True), is_chat=True)


@dataclass
class Completion:
    """`ids` runs through the stop token or stop string. `text` ends before it."""

    prompt_ids: list[int]
    seed: int
    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: Literal["stop", "length"] = "length"
    first_token_seconds: float = (
        0.0  # This and `seconds` count from the batch's start, compiling included.
    )
    seconds: float = 0.0
    tokens_per_second: float | None = (
        None  # of steady decoding; None for a row too short to show it
    )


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
    """Generate for the prompts as one batch. `on_text` is given each piece of text as soon as it is certain."""
    if "" in stops:
        raise UserError("a stop string cannot be empty")
    rows = [
        _Row(
            Completion(prompt.ids, sampling.seed + index),
            TextStream(tokenizer, stops, mid_text=not prompt.is_chat),
            engine.room_after(prompt.ids, max_tokens),
            tokenizer.stop_ids,
        )
        for index, prompt in enumerate(prompts)
    ]
    start, ids = time.perf_counter(), [prompt.ids for prompt in prompts]
    for chunk in engine.stream(ids, sampling, max_tokens=max_tokens, stop_ids=tokenizer.stop_ids):
        seconds = time.perf_counter() - start
        for row, fresh in zip(rows, chunk, strict=True):
            if not row.has_ended:
                on_text(row.extend(fresh, seconds))
        if all(row.has_ended for row in rows):
            break
    return [row.completion for row in rows]


@dataclass
class _Row:
    completion: Completion
    stream: TextStream
    room: int
    stop_ids: Sequence[int]
    arrivals: list[tuple[int, float]] = field(default_factory=list)  # tokens so far, and seconds

    @property
    def has_ended(self) -> bool:
        return self.completion.finish_reason == "stop" or len(self.completion.ids) == self.room

    def extend(self, fresh: list[int], seconds: float) -> str:
        """Take new ids, and return the text that they settle."""
        completion, text = self.completion, ""
        for token in fresh:
            completion.ids.append(token)
            if token not in self.stop_ids:
                text += self.stream.add(token)
            if token in self.stop_ids or self.stream.stopped:
                completion.finish_reason = "stop"
                break
        self.arrivals.append((len(completion.ids), seconds))
        if self.has_ended:
            text += self.stream.finish()
            self._record_timings()
        completion.text += text
        return text

    def _record_timings(self) -> None:
        self.completion.first_token_seconds, self.completion.seconds = (
            self.arrivals[0][1],
            self.arrivals[-1][1],
        )
        # The second arrival waited for the decode loop to compile, and the last is cut short.
        if len(steady := self.arrivals[1:-1]) > 1:
            (tokens_before, start), (tokens, end) = steady[0], steady[-1]
            self.completion.tokens_per_second = (tokens - tokens_before) / (end - start)
