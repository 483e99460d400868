"""A vocabulary, with what a model needs around it: special ids and a chat template."""

import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from scops.errors import UserError
from scops.text.hf_files import read_tokenizer_files
from scops.text.template import CHATML, CHATML_END, render

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]
ENDS_OF_TURN = (CHATML_END, "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
BYTE_TOKEN = re.compile(
    r"<0x[0-9A-F]{2}>"
)  # how SentencePiece spells a byte that no other token covers
# A text that each way of splitting treats differently.
PROBE = "She'd SAID'S 1987 or 20045:\n\n1.  camelCase(x);\r\n\tcafe\u0301 \ufb01n 東京 🌸 "


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """`stop_ids` gains the EOS and the template's end of turn, which the files of a base model often leave out."""

    backend: tokenizers.Tokenizer = dataclasses.field(repr=False)
    chat_template: str | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    pad_id: int | None = (
        None  # Padding here is masked by position. It is kept for the tools that read an export.
    )

    def __post_init__(self) -> None:
        ends = [
            self.backend.token_to_id(end)
            for end in ENDS_OF_TURN
            if end in (self.chat_template or CHATML)
        ]
        stop_ids = dict.fromkeys(
            token for token in (self.eos_id, *self.stop_ids, *ends) if token is not None
        )
        object.__setattr__(self, "stop_ids", tuple(stop_ids))

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id. A model's embedding may have spare rows beyond it."""
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Of what the tokenizer does rather than how it is saved, so that it outlives library versions."""
        merges = json.loads(self.backend.to_str())["model"].get("merges")
        splitting = [sorted(self.backend.get_vocab().items()), merges, self.encode(PROBE)]
        settings = [self.chat_template, self.bos_id, self.eos_id, sorted(self.stop_ids)]
        return hashlib.sha256(json.dumps([splitting, settings]).encode()).hexdigest()[:16]

    @cached_property
    def adds_bos(self) -> bool:
        return (
            self.encode("a")[:1] == [self.bos_id] != self.encode("a", add_special_tokens=False)[:1]
        )

    @cached_property
    def template(self) -> str:
        """The chat template in effect: the model's own, or else ChatML."""
        if self.chat_template:
            return self.chat_template
        if self.backend.token_to_id(CHATML_END) is not None or self.eos_id is None:
            logger.warning("The model has no chat template: using ChatML.")
            return CHATML
        # An end of turn spelled in several tokens could never stop generation.
        logger.warning(
            "The model has no chat template: using ChatML, with %s to end a turn.",
            self._token(self.eos_id),
        )
        return CHATML.replace(f"'{CHATML_END}'", "eos_token")

    def for_chat(self) -> "Tokenizer":
        """With the template in effect as its own, so that it is saved and exported."""
        return (
            self if self.chat_template else dataclasses.replace(self, chat_template=self.template)
        )

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"the text is not valid Unicode: see character {error.start + 1}"
            ) from None
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        now: datetime | None = None,
    ) -> str:
        """`now` stands in for the clock, in a template that writes the date."""
        return render(
            self.template,
            now=now,
            messages=[dict(message) for message in messages],
            add_generation_prompt=add_generation_prompt,
            bos_token=self._token(self.bos_id) or "",
            eos_token=self._token(self.eos_id) or "",
            tools=None,
            documents=None,
        )

    def encode_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> list[int]:
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt)
        ids = self.encode(text, add_special_tokens=False)
        return self.missing_bos(ids) + ids

    def missing_bos(self, ids: list[int]) -> list[int]:
        """What gives a rendered conversation one BOS, whether the template writes it, the tokenizer adds it or both."""
        return (
            [self.bos_id]
            if self.bos_id is not None and self.adds_bos and ids[:1] != [self.bos_id]
            else []
        )

    def save(self, folder: Path | str) -> None:
        """Write Hugging Face's files. The stop ids go in generation_config.json."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.backend.save(str(folder / "tokenizer.json"), pretty=False)
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # A model's own class may override tokenizer.json.
            "bos_token": self._token(self.bos_id),
            "eos_token": self._token(self.eos_id),
            "pad_token": self._token(self.pad_id),
            "add_bos_token": self.adds_bos,
            "clean_up_tokenization_spaces": False,
            "chat_template": self.chat_template,
        }
        generation = {"bos_token_id": self.bos_id, "eos_token_id": list(self.stop_ids) or None}
        for name, content in (
            ("tokenizer_config.json", settings),
            ("generation_config.json", generation),
        ):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path | str) -> "Tokenizer":
        """Read Hugging Face's files. tokenizer.json decides how text is split, whatever class the config names."""
        return cls(**read_tokenizer_files(Path(folder)))

    def _token(self, token_id: int | None) -> str | None:
        return None if token_id is None else self.backend.id_to_token(token_id)
