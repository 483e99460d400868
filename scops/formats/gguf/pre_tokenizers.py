"""How byte-level BPE splits text before it merges. A GGUF holds only a name for this."""

import json
from typing import NamedTuple

import tokenizers
from tokenizers import pre_tokenizers


class PreTokenizer(NamedTuple):
    digits: int | None = (
        None  # how many make a word under Llama 3's pattern; None is GPT-2's pattern
    )
    digits_first: bool = False  # Split off each digit before the pattern applies.
    ignore_merges: bool = (
        False  # A word that is in the vocabulary is one token, whatever the merges say.
    )
    adds_bos: bool = False  # for a file that does not say

    @property
    def pattern(self) -> str | None:
        if self.digits is None:
            return None
        number = r"\p{N}" if self.digits == 1 else rf"\p{{N}}{{1,{self.digits}}}"
        words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
        return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.digits_first:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        return pre_tokenizers.Sequence(steps)


PRE_TOKENIZERS = {
    "llama-bpe": PreTokenizer(digits=3, ignore_merges=True, adds_bos=True),
    "qwen2": PreTokenizer(digits=1),
    "smollm": PreTokenizer(digits_first=True),
    "gpt-2": PreTokenizer(),
}
ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def pre_tokenizer_name(backend: tokenizers.Tokenizer) -> str | None:
    """llama.cpp's name for the way that this tokenizer splits text, if it is one of those above."""
    if backend.pre_tokenizer is None:
        return None
    steps = _steps(backend.pre_tokenizer)
    return next(
        (name for name, known in PRE_TOKENIZERS.items() if _steps(known.build()) == steps), None
    )


def _steps(pre_tokenizer: pre_tokenizers.PreTokenizer) -> list[dict[str, object]]:
    state = json.loads(pre_tokenizer.__getstate__())
    return [
        step | {"trim_offsets": None} for step in state.get("pretokenizers", [state])
    ]  # Offsets change no id.
