"""Decoders that give an added token back as it is spelled, as llama.cpp does.

The library's own treat it as any other token, and so take its é for a byte and its ▁ for a space.
"""

import re
from collections.abc import Iterable

from tokenizers import Regex, decoders, pre_tokenizers

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's


def byte_level_decoder(added: Iterable[str]) -> decoders.Decoder:
    plain = decoders.ByteLevel()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # The longest go first, so that what one becomes is never taken for another.
    garbled = [token for token in added if plain.decode([token]) != token]
    steps = [
        _replace_token(token, to_bytes.pre_tokenize_str(token)[0][0])
        for token in sorted(garbled, key=len, reverse=True)
    ]
    return decoders.Sequence([*steps, plain]) if steps else plain


def restore_spaces(added: Iterable[str]) -> list[decoders.Decoder]:
    """SentencePiece's first step of decoding."""
    kept = [_replace_token(token.replace(SPACE, " "), token) for token in added if SPACE in token]
    return [decoders.Replace(SPACE, " "), *kept]


def _replace_token(token: str, replacement: str) -> decoders.Decoder:
    return decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), replacement)
