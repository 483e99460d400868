"""Open what a config or a command names, for training, validation or evaluation.

Documents and conversations are told apart by their content, so no copy of one that is held out
is trained on.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scops.config import DataConfig
from scops.data.cache import cache_root
from scops.data.corpus import Corpus, Reading, prepare
from scops.data.dataset import ChatDataset, Dataset, TextDataset
from scops.data.files import DataFile
from scops.data.sources import Source, find_files
from scops.errors import UserError
from scops.text import Tokenizer
from scops.text.tools import read_tools

log = logging.getLogger(__name__)

FEWEST_ROWS_TO_SPLIT = 10  # of text; a smaller corpus cannot spare a whole row


# For conversations a flag each, and for text the spans of tokens: [spans, 2].
Part = np.ndarray


def open_dataset(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    seed: int,
    exclude: Sequence[Path] = (),
    lenient: bool = False,
) -> tuple[Dataset, Dataset | None]:
    """The training and validation sets. The seed orders the batches; it has no part in the split.

    Folders and globs leave out what is under `exclude`. With `lenient`, a field that cannot be
    honoured gets a warning instead of a refusal.
    """
    root = cache_root(config.cache)
    reading = Reading(config.seq_len, config.fields, lenient=lenient)

    def dataset(corpus: Corpus, part: Part) -> Dataset:
        kind = ChatDataset if corpus.conversations else TextDataset
        return kind(corpus, part, tokenizer, config.seq_len, seed)

    listed = find_files(config.train, root, config.encoding, exclude)
    valid_files = find_files(config.valid, root, config.encoding, exclude) if config.valid else []
    files = _less_validation(listed, valid_files)
    corpus = prepare(files, reading, tokenizer, root)
    valid: Dataset | None = None
    if valid_files:
        held_out = prepare(valid_files, reading, tokenizer, root)
        scored = held_out.examples["row"] if held_out.conversations else slice(None)
        is_kept = ~np.isin(_identities(corpus), _identities(held_out)[scored])
        if is_kept.any():
            valid = _checked(dataset(held_out, _whole(held_out)), "data.valid")
        else:
            log.warning("data.valid holds all of data.train, so there is no validation.")
        has_copies = bool(is_kept.any()) and not is_kept.all()
        part = _less_copies(corpus, is_kept) if has_copies else _whole(corpus)
    else:
        divide = _split_conversations if corpus.conversations else _split_text
        originals, place = _originals(corpus)
        part, valid_part = divide(corpus, originals, place, config)
        has_copies = config.valid_fraction > 0 and len(originals) < len(place)
        if valid_part is not None and (sample := dataset(corpus, valid_part)).rows:
            valid = _checked(sample, "the validation split")
        elif config.valid_fraction:
            log.info("The data is too small to hold any out. data.valid can name some.")

    train = _checked(dataset(corpus, part), "data.train")
    is_recoded = any(not file.encoding.startswith("utf") for file in files)
    train.corrected = bool(corpus.corrected or has_copies or files != listed or is_recoded)
    return train, valid


def open_evaluation(
    source: Source,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    encoding: str | None = None,
    tools: Any = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Dataset:
    """Text byte for byte, with no EOS added at its end; or the replies of conversations.

    A row's own tools and template kwargs override those given here.
    """
    root = cache_root(None)
    defaults = {"tools": read_tools(tools), "template_kwargs": dict(template_kwargs or {})}
    reading = Reading(seq_len, verbatim=True, defaults=defaults)
    corpus = prepare(find_files(source, root, encoding), reading, tokenizer, root)
    if corpus.conversations:
        return _checked(ChatDataset(corpus, _whole(corpus), tokenizer, seq_len, 0), str(source))
    span = np.array([[0, len(corpus.tokens) - int(corpus.pieces["added_eos"][-1])]])
    return _checked(TextDataset(corpus, span, tokenizer, seq_len, 0), str(source))


def _whole(corpus: Corpus) -> Part:
    if corpus.conversations:
        return np.ones(corpus.conversations, bool)
    return np.array([[0, len(corpus.tokens)]])


def _identities(corpus: Corpus) -> np.ndarray:
    """A number for each document or conversation, which only its copies share."""
    if not corpus.conversations:
        return np.add.reduceat(corpus.hashes, np.flatnonzero(corpus.pieces["first"]))
    identities = np.arange(corpus.conversations, dtype=np.uint64)  # for those with no example
    identities[corpus.examples["row"]] = 0
    np.add.at(identities, corpus.examples["row"], corpus.hashes)
    return identities


def _documents(corpus: Corpus) -> np.ndarray:
    lengths = corpus.pieces["length"]
    starts = (np.cumsum(lengths) - lengths)[corpus.pieces["first"]]
    return np.stack([starts, [*starts[1:], len(corpus.tokens)]], axis=1)


def _originals(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are no copy of an earlier one, and for each row its place among them."""
    _, firsts, groups = np.unique(_identities(corpus), return_index=True, return_inverse=True)
    originals = np.sort(firsts)
    return originals, np.searchsorted(originals, firsts[groups])


def _less_validation(files: list[DataFile], valid_files: list[DataFile]) -> list[DataFile]:
    held_out = {file.path.resolve() for file in valid_files}
    if not (kept := [file for file in files if file.path.resolve() not in held_out]):
        return files
    for path in dict.fromkeys(file.path for file in files if file.path.resolve() in held_out):
        log.warning("%s is in data.valid, so it is not trained on.", path)
    return kept


def _less_copies(corpus: Corpus, is_kept: np.ndarray) -> np.ndarray:
    log.warning("%d rows of data.train are in data.valid too, and are left out.", (~is_kept).sum())
    return is_kept if corpus.conversations else _joined(_documents(corpus)[is_kept])


def _split_conversations(
    corpus: Corpus, originals: np.ndarray, place: np.ndarray, config: DataConfig
) -> tuple[Part, Part | None]:
    count = len(originals)
    is_held_out = np.random.RandomState(0).permutation(count) < int(count * config.valid_fraction)
    valid = np.zeros(corpus.conversations, bool)
    valid[originals[is_held_out]] = True
    return ~is_held_out[place], valid


def _split_text(
    corpus: Corpus, originals: np.ndarray, place: np.ndarray, config: DataConfig
) -> tuple[Part, Part | None]:
    """The end of the text is held out, so that at most one document is on both sides."""
    starts, stops = _documents(corpus).T
    lengths = (stops - starts)[originals]
    rows = (lengths.sum() - 1) // config.seq_len
    if not config.valid_fraction or rows < FEWEST_ROWS_TO_SPLIT:
        return _whole(corpus), None
    cut = (rows - max(1, int(rows * config.valid_fraction))) * config.seq_len
    before_cut = cut - (np.cumsum(lengths) - lengths)
    # The token at the cut is training's last target, and validation's first input.
    train = [starts, starts + np.clip(before_cut + 1, 0, lengths)[place]]
    valid = [starts[originals] + np.clip(before_cut, 0, lengths), stops[originals]]
    return _joined(np.stack(train, axis=1)), _joined(np.stack(valid, axis=1))


def _joined(spans: np.ndarray) -> np.ndarray:
    """Less the empty spans, and with those that touch as one."""
    starts, stops = spans[spans[:, 0] < spans[:, 1]].T
    is_apart = starts[1:] != stops[:-1]
    return np.stack([starts[np.r_[True, is_apart]], stops[np.r_[is_apart, True]]], axis=1)


def _checked(dataset: Dataset, name: str) -> Dataset:
    stats = dataset.stats
    length = f"a length of {dataset.seq_len:,} tokens"
    if not dataset.rows and not dataset.chat:
        raise UserError(f"{name} has fewer than two tokens, so there is nothing to predict.")
    if not dataset.rows:
        raise UserError(
            f"No example in {name} has both a prompt and a reply that starts within {length}."
        )
    if stats.dropped:
        log.warning(
            "%s: dropped %d examples that have no reply within %s.", name, stats.dropped, length
        )
    if stats.truncated:
        log.warning(
            "%s: cut %d of %d examples to %s.", name, stats.truncated, stats.examples, length
        )
    return dataset
