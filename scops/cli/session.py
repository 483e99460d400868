"""What `scops infer` shows: answers to given prompts, or an interactive chat."""

import contextlib
import dataclasses
import itertools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence

from scops.api import Model, template_kwargs
from scops.cli.notices import kernel_notices_held
from scops.cli.output import print_json
from scops.errors import UserError
from scops.generation import Completion, Prompt, Sampling, complete
from scops.text.conversation import Conversation, Message
from scops.text.tools import Tool

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Session:
    model: Model
    sampling: Sampling
    max_tokens: int
    stops: Sequence[str]
    system: str | None
    tools: list[Tool] | None
    thinking: bool | None
    as_json: bool

    def answer(self, sources: Mapping[str, str | Conversation], batch_size: int) -> None:
        """Every prompt is checked before the first one runs."""
        prompts = []
        for place, source in sources.items():
            try:
                prompts.append(self._prompt(source))
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
        if len(prompts) == 1:
            self._stream(prompts[0])
            return
        size = min(batch_size, len(prompts))  # `batched` allocates the whole size at once.
        for batch in itertools.batched(prompts, size):
            for prompt, completion in zip(batch, self._complete(batch), strict=True):
                if self.as_json:
                    print_json(dataclasses.asdict(completion))
                else:
                    print(self._lead(prompt) + completion.text + "\n", flush=True)

    def converse(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and history)

        logger.info("Ctrl-C stops a reply, /clear starts over and Ctrl-D leaves.")
        history: list[Message] = []
        while (line := _ask()) is not None:
            if line.strip() == "/clear":
                history = []
            elif line.strip():
                try:
                    history = self._reply([*history, {"role": "user", "content": line}])
                except UserError as error:
                    logger.warning("%s", error)
                except KeyboardInterrupt:
                    print(file=sys.stderr)
                    logger.info("Stopped, and left out of the conversation.")

    def _reply(self, messages: list[Message]) -> list[Message]:
        """The conversation with its reply. The oldest turns go if the reply would not fit."""
        context = self.model.transformer.config.max_length
        count = len(messages)
        longest = context - min(self.max_tokens, context // 4)
        while len(messages) > 1 and len(self._encode(Conversation(messages)).ids) > longest:
            messages = messages[2:]
        prompt = self._prompt(Conversation(messages))
        if forgotten := count - len(messages):
            logger.warning("The context is full: the oldest %d messages are forgotten.", forgotten)
        return [*messages, {"role": "assistant", "content": self._stream(prompt).text}]

    def _encode(self, source: str | Conversation) -> Prompt:
        if self.system is not None and isinstance(source, Conversation):
            system = {"role": "system", "content": self.system}
            if source.messages[0]["role"] != "system":
                source = dataclasses.replace(source, messages=[system, *source.messages])
        kwargs = template_kwargs(self.thinking)
        return Prompt.of(source, self.model.tokenizer, tools=self.tools, template_kwargs=kwargs)

    def _prompt(self, source: str | Conversation) -> Prompt:
        prompt = self._encode(source)
        self.model.engine.remaining_after(prompt.ids, self.max_tokens)
        return prompt

    def _stream(self, prompt: Prompt) -> Completion:
        if self.as_json:
            [completion] = self._complete([prompt])
            print_json(dataclasses.asdict(completion))
            return completion
        has_begun = False

        def show(piece: str) -> None:
            nonlocal has_begun
            if not has_begun:
                until_the_end.enter_context(kernel_notices_held())
                until_the_end.callback(print, flush=True)  # End the line, even after an error.
                piece = self._lead(prompt) + piece
                has_begun = True
            print(piece, end="", flush=True)

        with contextlib.ExitStack() as until_the_end:
            [completion] = self._complete([prompt], show)
        logger.info("%s", self._summary(completion))
        return completion

    def _complete(
        self, prompts: Sequence[Prompt], show: Callable[[str], None] = lambda _: None
    ) -> list[Completion]:
        sampling = self.sampling
        # Each prompt has a seed of its own, however the batches fall.
        self.sampling = dataclasses.replace(sampling, seed=sampling.seed + len(prompts))
        return complete(
            self.model.engine,
            self.model.tokenizer,
            prompts,
            sampling,
            max_tokens=self.max_tokens,
            stops=self.stops,
            on_text=show,
        )

    def _lead(self, prompt: Prompt) -> str:
        """A reader sees a continuation after its prompt. A pipe gets the new text alone."""
        if prompt.is_chat or not sys.stdout.isatty():
            return ""
        tokenizer = self.model.tokenizer
        return f"\033[2m{tokenizer.decode(prompt.ids[tokenizer.adds_bos :])}\033[0m"  # dimmed

    def _summary(self, completion: Completion) -> str:
        count = len(completion.ids)
        parts = [f"{count} tokens, the first after {completion.first_token_seconds:.2f} s"]
        if completion.tokens_per_second:
            parts.append(f"then {completion.tokens_per_second:,.1f} tokens/s")
        if completion.finish_reason == "length":
            parts.append(
                "cut off by --max-tokens" if count == self.max_tokens else "the context is full"
            )
        return f"[{', '.join(parts)}]"


def _ask() -> str | None:
    """The user's next line, or None when they leave."""
    try:
        if sys.stdout.isatty():
            return input("\n> ")
        print("\n> ", end="", file=sys.stderr, flush=True)
        return input()
    except KeyboardInterrupt:  # One that just misses a reply must not cost the conversation.
        return ""
    except EOFError:
        print(file=sys.stderr)
        return None
