"""Conversations as text with target spans, through any chat template.

A reply is trained in the very context in which it would be generated: the template's generation prompt for the
messages before it. Turns share one example for as long as each prompt continues the text so far. Where a template
rewrites earlier turns (Qwen3 drops their reasoning, Mistral moves the system prompt), a new example starts.
"""

import logging
from datetime import datetime
from functools import partial
from typing import NamedTuple

from scops.data.shapes import Conversation, Message
from scops.errors import UserError
from scops.text import Tokenizer

log = logging.getLogger(__name__)

# Stand-ins that show what a template writes around a message.
QUESTION, ANSWER = "ScopsProbeQuestion", "ScopsProbeAnswer"
ASKED: Message = {"role": "user", "content": QUESTION}
START_OF_THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
# For templates that write the date, so that the same data gives the same tokens on any day. It is Llama 3's default.
TODAY = datetime(2024, 7, 26)


class Transcript(NamedTuple):
    text: str
    targets: list[tuple[int, int]]  # spans of characters


class Transcriber:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._render = partial(tokenizer.render_chat, now=TODAY)
        self._stops = [
            stop for stop in map(tokenizer.backend.id_to_token, tokenizer.stop_ids) if stop
        ]
        self._cue = self._after_question([ASKED], add_generation_prompt=True)
        answered = self._after_question([ASKED, {"role": "assistant", "content": ANSWER}])
        self._opening, found, self._closing = answered.partition(ANSWER)
        if not found:
            raise UserError(
                "The chat template leaves out the assistant's text, so there is nothing to train on."
            )
        self._end_of_turn = (
            self._through_stop_token(self._closing) or self._stand_in_for_stop_token()
        )
        if (
            tokenizer.encode(ANSWER + self._end_of_turn, add_special_tokens=False)[-1]
            not in tokenizer.stop_ids
        ):
            problem = (
                f"The tokenizer does not read {self._end_of_turn!r} after a reply as its stop token"
            )
            raise UserError(f"{problem}, so a model tuned with it could never stop.")

    def __call__(self, conversation: Conversation) -> list[Transcript]:
        transcripts: list[Transcript] = []
        for index in conversation.replies:
            prompt = self._render(conversation.messages[:index], add_generation_prompt=True)
            filler, reply = self._reply(conversation.messages[index])
            earlier = (
                transcripts.pop().targets
                if transcripts and prompt.startswith(transcripts[-1].text)
                else []
            )
            text = prompt + filler + reply
            transcripts.append(Transcript(text, [*earlier, (len(text) - len(reply), len(text))]))
        return transcripts

    def _reply(self, message: Message) -> tuple[str, str]:
        """What the template puts in of its own accord (an empty think block), and what the assistant says."""
        content = message["content"]
        turn = self._after_question([ASKED, message])
        # DeepSeek-R1's finished turns are not what it generates: they lack the think block, which its prompt opens.
        as_written = not self._opening.startswith(self._cue) or (
            END_OF_THOUGHT in content and END_OF_THOUGHT not in turn
        )
        for key in message.keys() & {"reasoning_content", "tool_calls"}:
            without = {name: value for name, value in message.items() if name != key}
            if as_written or turn == self._after_question([ASKED, without]):
                raise UserError(
                    f"this chat template would leave out `{key}`. Move it into `content`, or remove it."
                )
        if as_written:
            filler, said = self._after_cue(content)
            return filler, said + self._end_of_turn
        if not turn.startswith(self._cue):
            raise self._out_of_reach()

        turn = turn.removeprefix(self._cue)
        if turn.endswith(self._closing):
            turn = turn.removesuffix(self._closing) + self._end_of_turn
        elif not (
            turn := self._through_stop_token(turn)
        ):  # A tool call may end with a stop token of its own.
            raise UserError("the chat template ends this reply with no stop token.")
        filler = self._opening.removeprefix(self._cue)
        if filler.strip() and turn.startswith(filler) and not content.startswith(filler.strip()):
            return filler, turn.removeprefix(filler)
        return "", turn

    def _after_cue(self, content: str) -> tuple[str, str]:
        """A reply as it was written, fitted to the think block that the prompt may have opened or closed."""
        said = content.removeprefix(self._cue.removeprefix(self._opening))
        if START_OF_THOUGHT not in self._cue:
            return "", said
        opens_thought = said.lstrip().startswith(START_OF_THOUGHT)
        if END_OF_THOUGHT in self._cue:
            if opens_thought:
                raise self._out_of_reach()
            return "", said
        if opens_thought:
            return "", said.partition(START_OF_THOUGHT)[2].lstrip()
        # Left open, the block would make reasoning of the answer.
        return "" if END_OF_THOUGHT in said else f"\n{END_OF_THOUGHT}\n\n", said

    def _out_of_reach(self) -> UserError:
        return UserError(
            f"the reply could never be generated, since the chat template's prompt ends {self._cue!r}."
        )

    def _after_question(
        self, messages: list[Message], *, add_generation_prompt: bool = False
    ) -> str:
        text = self._render(messages, add_generation_prompt=add_generation_prompt)
        return text.partition(QUESTION)[2]

    def _through_stop_token(self, text: str) -> str:
        return text[
            : min((text.index(stop) + len(stop) for stop in self._stops if stop in text), default=0)
        ]

    def _stand_in_for_stop_token(self) -> str:
        if not self._stops:
            raise UserError(
                "The tokenizer has no end-of-text token, so a model tuned with it could never stop."
            )
        stop = self._stops[0]
        log.warning(
            "The chat template ends a reply with no stop token: replies are trained to end with %s.",
            stop,
        )
        return stop
