"""Conversations as text with target spans, through any chat template.

A reply is trained in the very context in which it would be generated: the prompt for the messages
before it. Turns share one example for as long as each prompt continues the text so far. Where a
template rewrites earlier turns (Qwen3 drops their reasoning), a new example starts.
"""

import dataclasses
import functools
from datetime import datetime
from typing import Any, NamedTuple

from scops.errors import UserError
from scops.text import Tokenizer
from scops.text.chat_format import ANSWER, ChatFormat, left_out
from scops.text.conversation import Conversation, Message, shared_kwargs
from scops.text.remarks import Remarks
from scops.text.thoughts import Thoughts, has_thought, tags_in

# For templates that write the date, so that data gives the same tokens on any day. Llama 3's own.
TODAY = datetime(2024, 7, 26)
FEW_REPLIES = 16  # Rendering a prompt for each reply is quadratic, so more take short cuts.
CHARACTERS_A_TOKEN = 16  # Few texts have more, so a shorter text is not worth cutting.
SPARE_TOKENS = 64  # The last tokens before a cut may differ from those of the whole text.


class Transcript(NamedTuple):
    text: str
    targets: list[tuple[int, int]]  # spans of characters


class Transcriber:
    """Of each example, at least the first `limit` tokens are written."""

    def __init__(self, tokenizer: Tokenizer, limit: int, remarks: Remarks) -> None:
        self._tokenizer = tokenizer
        self._limit = limit + SPARE_TOKENS
        self.remarks = remarks
        self._end_of_turn = functools.cache(self._find_end_of_turn)  # It warns only once.
        self.shared_kwargs: dict[str, Any] | None = None  # those of every reply so far

    def __call__(self, conversation: Conversation) -> list[Transcript]:
        if not conversation.replies:
            self._tokenizer.chat_format().check_roles(conversation.messages)
            return []
        messages = self._tokenizer.less_spelled_tokens(conversation.messages)
        self.remarks.corrected |= messages != conversation.messages
        messages = [self._clipped(message) for message in messages]
        conversation = dataclasses.replace(conversation, messages=messages)
        is_long = len(conversation.replies) > FEW_REPLIES
        transcripts = (is_long and self._transcribe(conversation, by_appending=True)) or (
            self._transcribe(conversation, by_appending=False)
        )
        return [Transcript(self.start_of(text), targets) for text, targets in transcripts]

    def _transcribe(self, conversation: Conversation, *, by_appending: bool) -> list[Transcript]:
        """`by_appending` guesses each prompt from the last, and gives nothing if that was wrong."""
        messages, tools, replies = conversation.messages, conversation.tools, conversation.replies
        gauge = _Gauge(self._tokenizer, self._limit, is_on=len(replies) > FEW_REPLIES)
        transcripts: list[Transcript] = []
        last, reply, is_full, is_over = 0, "", False, False
        for index in replies:
            # A prompt that is too long may shrink at the next question, which drops reasoning.
            follows_question = messages[index - 1]["role"] == "user"
            if is_over or (is_full and not follows_question):
                if len(transcripts[-1].targets) <= 1:
                    transcripts.append(Transcript("", []))  # counted as dropped
                continue
            chat = self._format_for(conversation, messages[index])
            if by_appending and transcripts:
                turns = chat.turn(messages[last:index], after_tool=False, cue=True)
                prompt = transcripts[-1].text + turns.partition(reply)[2]
            else:
                prompt = chat.prompt(messages[:index], tools)
            reply = self._reply(chat, conversation, index)
            continues = transcripts and prompt.startswith(transcripts[-1].text)
            earlier = transcripts.pop().targets if continues else []
            span = len(prompt), len(prompt) + len(reply)
            transcripts.append(Transcript(prompt + reply, [*earlier, span]))
            last = index
            is_full = gauge.is_full(prompt)
            is_over = is_full and follows_question
            self.remarks.corrected |= is_full

        if by_appending and prompt != chat.prompt(messages[:last], tools):
            return []
        chat.check(conversation, last, self.remarks)
        return transcripts

    def _format_for(self, conversation: Conversation, reply: Message) -> ChatFormat:
        """Unless the row decides, thinking is on for a reply that has reasoning, and else off."""

        def under(kwargs: dict[str, Any]) -> ChatFormat:
            has_tools = bool(conversation.tools)
            return self._tokenizer.chat_format(kwargs, has_tools=has_tools, now=TODAY)

        kwargs = {**self._tokenizer.template_defaults, **conversation.template_kwargs}
        is_open = "enable_thinking" not in conversation.template_kwargs
        if is_open and (usual := under(kwargs)).can_think:
            kwargs["enable_thinking"] = has_reasoning(reply)
            self.remarks.corrected |= under(kwargs).preamble != usual.preamble
        earlier = kwargs if self.shared_kwargs is None else self.shared_kwargs
        self.shared_kwargs = shared_kwargs([earlier, kwargs])
        return under(kwargs)

    def _reply(self, chat: ChatFormat, conversation: Conversation, index: int) -> str:
        """What the model must write after its prompt, through the token that stops it."""
        message = conversation.messages[index]
        after_tool = conversation.messages[index - 1]["role"] == "tool"
        thought, message = chat.thought_of(message) if chat.hides_thoughts else ("", message)
        turn = chat.turn([message], after_tool)
        cue, addition, opening, closing = chat.layout(after_tool)
        if closing is None:
            raise UserError("the chat template leaves out the assistant's text.")
        for what, without in _less_each_part(message).items():
            if chat.turn([without], after_tool) == turn:
                is_note = conversation.has_reasoning_column and what == "`reasoning_content`"
                (self.remarks.warn if is_note else self.remarks.refuse)(left_out(what))
        content = message["content"]
        end_of_turn = self._end_of_turn(closing)
        thoughts = chat.thoughts
        if chat.hides_thoughts:
            said = self._through_stop_token(turn.removeprefix(opening) + end_of_turn)
            return _after_think_tag(cue + addition, thought + said, thoughts)
        # DeepSeek-R1's finished turns are not what it generates: they lack the think block.
        drops_thought = thoughts.end in content and thoughts.end not in turn
        if drops_thought or not opening.startswith(cue):
            has_calls = "tool_calls" in message and turn.startswith(opening)
            said = self._through_stop_token(turn.removeprefix(opening)) if has_calls else ""
            said = (said or content + end_of_turn).removeprefix(cue.removeprefix(opening))
            return _after_think_tag(cue + addition, said, thoughts)
        if content.count(thoughts.end) > turn.count(thoughts.end):
            self.remarks.refuse(left_out(f"the text between a reply's two `{thoughts.end}`"))
        if not turn.startswith(cue):
            raise _out_of_reach(cue, "`tool_calls`" if "tool_calls" in message else "the reply")

        turn = turn.removeprefix(cue)
        if thoughts.end in addition and thoughts.end in turn and not turn.startswith(addition):
            raise _out_of_reach(cue + addition)
        unasked = opening.removeprefix(cue).removeprefix(addition)
        self.remarks.corrected |= bool(unasked.strip()) and thoughts.end not in unasked
        turn = turn.removeprefix(addition)
        if turn.endswith(closing):
            return turn.removesuffix(closing) + end_of_turn
        if not (turn := self._through_stop_token(turn)):  # A call may have a stop token of its own.
            raise UserError("the chat template ends this reply with no stop token.")
        return turn

    def _find_end_of_turn(self, closing: str) -> str:
        never_stops = "so a model tuned with it could never stop."
        if not self._tokenizer.stop_tokens:
            raise UserError(f"The tokenizer has no end-of-text token, {never_stops}")
        if not (end := self._through_stop_token(closing)):
            end = self._tokenizer.stop_tokens[0]
            self.remarks.warn(
                f"the chat template ends a reply with no stop token: replies end with {end}."
            )
        last = self._tokenizer.encode(ANSWER + end, add_special_tokens=False)[-1]
        if last not in self._tokenizer.stop_ids:
            raise UserError(f"The tokenizer does not read {end!r} as a stop token, {never_stops}")
        return end

    def _through_stop_token(self, text: str) -> str:
        ends = (
            text.index(stop) + len(stop) for stop in self._tokenizer.stop_tokens if stop in text
        )
        return text[: min(ends, default=0)]

    def _clipped(self, message: Message) -> Message:
        """Less what no example could reach. A template may drop a thought and keep the rest."""
        for key in "content", "reasoning_content":
            if len(message.get(key, "")) > CHARACTERS_A_TOKEN * self._limit:
                parts = message[key].rpartition(tags_in(message[key]).end)
                message = message | {key: "".join(map(self.start_of, parts))}
        return message

    def start_of(self, text: str) -> str:
        """Enough of it to pass the limit. The tokenizer needs 200 bytes for each character."""
        size = CHARACTERS_A_TOKEN * self._limit
        while size < len(text):
            if len(self._tokenizer.encode(text[:size])) > self._limit:
                self.remarks.corrected = True
                return text[:size]
            size *= 2
        return text


@dataclasses.dataclass
class _Gauge:
    """Tells when growing prompts pass a number of tokens, while tokenizing few of them."""

    tokenizer: Tokenizer
    limit: int
    is_on: bool
    characters: int = 0  # at which the next count is due

    def is_full(self, prompt: str) -> bool:
        if not self.is_on or len(prompt) <= self.characters:
            return False
        tokens = len(self.tokenizer.encode(prompt))
        self.characters = int(1.02 * len(prompt) * self.limit / max(tokens, 1))
        return tokens > self.limit


def has_reasoning(reply: Message) -> bool:
    return "reasoning_content" in reply or has_thought(reply["content"])


def _less_each_part(reply: Message) -> dict[str, Message]:
    """A template that writes one of these as it writes the reply leaves that part out."""
    trials = {
        f"`{key}`": {name: value for name, value in reply.items() if name != key}
        for key in ("reasoning_content", "tool_calls")
        if key in reply
    }
    if "tool_calls" in reply and reply["content"].strip():
        trials["the `content` beside `tool_calls`"] = reply | {"content": ""}
    return trials


def _after_think_tag(prompt_end: str, said: str, thoughts: Thoughts) -> str:
    """A reply as it was written, fitted to the think block that the prompt opens or closes."""
    opens_thought = said.lstrip().startswith(thoughts.start)
    if not thoughts.is_open(prompt_end):
        if opens_thought and thoughts.end in prompt_end:
            raise _out_of_reach(prompt_end)
        return said
    if opens_thought:
        return said.partition(thoughts.start)[2].lstrip()
    # Left open, the block would make reasoning of the answer.
    return said if thoughts.end in said else thoughts.closing + said


def _out_of_reach(prompt_end: str, what: str = "the reply") -> UserError:
    return UserError(
        f"{what} could never be generated, since the chat template's prompt ends {prompt_end!r}."
    )
