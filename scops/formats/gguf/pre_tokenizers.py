"""How byte-level BPE splits text before it merges. A GGUF holds only a name for this."""

import json
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes the space or the sign before it.
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
CJK = "\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff"
LLAMA_3 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"
QWEN_2 = LLAMA_3.replace("{1,3}", "")
QWEN_3_5 = (
    rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
DEEPSEEK_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+")


def _tekken(upper: str, lower: str) -> str:
    """A word ends where its case goes from lower to upper."""
    words = f"{LEAD}{upper}*{lower}+|{LEAD}{upper}+{lower}*"
    return rf"{words}|\p{{N}}|{SIGNS}[\r\n/]*|{SPACES}"


# llama.cpp knows the case of ASCII letters only, and leaves white space out of a range.
TEKKEN = _tekken(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]")
CJK_WORD = rf"[{CJK}&&\S]+"
# So these, as their tokenizer.json has them, differ a little from llama.cpp's.
PUBLISHED = {
    "tekken": (_tekken(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),),
    "deepseek-coder": (*DEEPSEEK_CODER, f"[{CJK}]+"),
}


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...] = ()  # Each splits the pieces further. With none, GPT-2's does.
    digits: bool = False  # Each digit is split off.
    ignore_merges: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # for a file that does not say

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in self.patterns
        ]
        if self.digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.patterns))
        return pre_tokenizers.Sequence(steps)


PRE_TOKENIZERS = {
    "llama-bpe": PreTokenizer((LLAMA_3,), ignore_merges=True, adds_bos=True),
    "smaug-bpe": PreTokenizer((LLAMA_3,)),
    "qwen2": PreTokenizer((QWEN_2,)),
    "qwen35": PreTokenizer((QWEN_3_5,)),
    "tekken": PreTokenizer((TEKKEN,), ignore_merges=True, adds_bos=True),
    "deepseek-coder": PreTokenizer((*DEEPSEEK_CODER, CJK_WORD), digits=True),
    "smollm": PreTokenizer(digits=True),
    "gpt-2": PreTokenizer(),
}
ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "falcon3"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "megrez"), "qwen2"),
    "dbrx": "smaug-bpe",
}


def pre_tokenizer_name(backend: tokenizers.Tokenizer) -> str | None:
    """llama.cpp's name for the way that this tokenizer splits text, if it is one of those above."""
    if backend.pre_tokenizer is None:
        return None
    way = _steps(backend.pre_tokenizer), getattr(backend.model, "ignore_merges", False)
    for name, known in PRE_TOKENIZERS.items():
        published = known._replace(patterns=PUBLISHED.get(name, known.patterns))
        if way in [(_steps(form.build()), form.ignore_merges) for form in (known, published)]:
            return name
    return None


def _steps(pre_tokenizer: pre_tokenizers.PreTokenizer) -> list[dict[str, Any]]:
    state = json.loads(pre_tokenizer.__getstate__())
    steps = state.get("pretokenizers", [state])
    return [step | {"trim_offsets": None} for step in steps]  # Offsets change no id.
