"""Hugging Face's tokenizer files, which overlap and often disagree, read as one."""

import json
import logging
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from scops.errors import UserError
from scops.text.json_file import read_json, read_text

logger = logging.getLogger(__name__)

TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


def read_tokenizer_files(folder: Path) -> dict[str, Any]:
    """The fields of a `Tokenizer`."""
    backend = _read_backend(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    _add_listed_tokens(backend, settings, folder / "tokenizer_config.json")
    backend = _with_verbatim_special_tokens(backend)
    starts, stops = (_special_ids(kind, folder, settings, backend) for kind in ("bos", "eos"))
    if (
        "bos_token" in settings and not settings["bos_token"]
    ):  # Qwen has none, whatever its config.json says.
        starts = []
    return {
        "backend": backend,
        "chat_template": _read_template(folder, settings),
        "bos_id": next(iter(starts), None),
        "eos_id": next(iter(stops), None),
        "stop_ids": tuple(stops),
        "pad_id": backend.token_to_id(pad)
        if isinstance(pad := _named("pad", settings), str)
        else None,
    }


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise UserError(
            f"{path.parent} has no tokenizer.json; transformers' save_pretrained writes one"
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"{path} is not a valid tokenizer: {error}") from None
    # Some files were saved with these on, and would cut or pad every text without a word.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _add_listed_tokens(
    backend: tokenizers.Tokenizer, settings: dict[str, Any], origin: Path
) -> None:
    """transformers adds the tokens that only tokenizer_config.json lists, so the model was trained with them."""
    try:
        listed = {
            int(index): AddedToken(
                entry["content"], **{flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry}
            )
            for index, entry in (settings.get("added_tokens_decoder") or {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{origin}: added_tokens_decoder should map each id to a token and its flags"
        ) from None
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    misplaced = []
    for index, token in sorted(listed.items()):
        if token.content not in present:
            own = backend.token_to_id(token.content)
            if index == (backend.get_vocab_size() if own is None else own):
                backend.add_tokens([token])
            else:
                misplaced.append(repr(token.content))
    if misplaced:
        names = ", ".join(misplaced[:3]) + (", ..." if misplaced[3:] else "")
        logger.warning(
            "%s lists %s under ids that do not fit tokenizer.json, which is followed.",
            origin,
            names,
        )


def _with_verbatim_special_tokens(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Early Llama files normalize `</s>` to `▁</s>`, which is then found only after a space."""
    added = backend.get_added_tokens_decoder().items()
    respelled = {
        index
        for index, token in added
        if token.special and backend.id_to_token(index) != token.content
    }
    if not respelled:
        return backend
    state = json.loads(
        backend.to_str()
    )  # Changed in place, the library would keep the old spelling.
    for token in state["added_tokens"]:
        token["normalized"] &= token["id"] not in respelled
    return tokenizers.Tokenizer.from_str(json.dumps(state))


def _named(kind: str, settings: dict[str, Any]) -> Any:
    named = settings.get(f"{kind}_token")
    return named.get("content") if isinstance(named, dict) else named


def _special_ids(
    kind: str, folder: Path, settings: dict[str, Any], backend: tokenizers.Tokenizer
) -> list[int]:
    """Every id that the folder's files give for "bos" or "eos", the tokenizer's own first."""
    named = _named(kind, settings)
    own = backend.token_to_id(named) if isinstance(named, str) else None
    if named and own is None:
        raise UserError(
            f"{folder / 'tokenizer_config.json'}: {kind}_token {named!r} is not in the vocabulary"
        )
    ids = ([] if own is None else [own]) + _listed_ids(
        folder / "generation_config.json", f"{kind}_token_id", backend
    )
    fallback = _listed_ids(folder / "config.json", f"{kind}_token_id", backend)
    # config.json often keeps its class's default ids, which in another vocabulary are ordinary text.
    return ids + [
        token for token in fallback if not ids or token in backend.get_added_tokens_decoder()
    ]


def _listed_ids(path: Path, key: str, backend: tokenizers.Tokenizer) -> list[int]:
    listed = read_json(path, optional=True).get(key)
    ids = [
        token
        for token in (listed if isinstance(listed, list) else [listed])
        if token not in (None, -1)
    ]
    for token in ids:
        whole = type(token) in (int, float) and 0 <= token < 2**32 and token == int(token)
        if not whole or backend.id_to_token(int(token)) is None:
            raise UserError(f"{path}: {key} {token!r} is not the id of a token")
    return list(map(int, ids))


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path) or None
    template = settings.get("chat_template")
    if isinstance(template, list):
        defaults = (
            entry
            for entry in template
            if isinstance(entry, dict) and entry.get("name") == "default"
        )
        template = next(defaults, {}).get("template")
    if not isinstance(template, str | None):
        raise UserError(f"{folder / 'tokenizer_config.json'}: chat_template should be text")
    return template or None
