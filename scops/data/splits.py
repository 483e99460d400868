"""Open what a config or a command names, for training, validation or evaluation."""

import logging

import numpy as np

from scops.config import DataConfig
from scops.data.cache import cache_root
from scops.data.corpus import Corpus, default_special_tokens, prepare
from scops.data.dataset import ChatDataset, Dataset, TextDataset
from scops.data.shapes import RowShapes
from scops.data.sources import Source, find_files
from scops.errors import UserError
from scops.text import Tokenizer

log = logging.getLogger(__name__)

FEWEST_ROWS_TO_SPLIT = 10  # of text; a smaller corpus cannot spare a whole row


def open_dataset(
    config: DataConfig, tokenizer: Tokenizer, *, seed: int
) -> tuple[Dataset, Dataset | None]:
    """The training and validation sets. The seed orders the batches; it has no part in the split."""
    root, shapes, seq_len = cache_root(config.cache), RowShapes(config.fields), config.seq_len
    valid_files = (
        find_files(config.valid, root) if config.valid else None
    )  # A typo here should not wait an hour.
    corpus = prepare(find_files(config.train, root), shapes, tokenizer, root)
    train: Dataset
    valid: Dataset | None = None

    if valid_files:
        train = _whole(corpus, "data.train", tokenizer, seq_len, seed)
        valid = _whole(
            prepare(valid_files, shapes, tokenizer, root), "data.valid", tokenizer, seq_len, seed
        )
    elif count := corpus.conversations:
        held_out = np.random.RandomState(0).permutation(count) < int(count * config.valid_fraction)
        train = _checked(ChatDataset(corpus, ~held_out, tokenizer, seq_len, seed), "data.train")
        if (sample := ChatDataset(corpus, held_out, tokenizer, seq_len, seed)).rows:
            valid = _checked(sample, "the validation split")
    elif (
        config.valid_fraction
        and (rows := (len(corpus.tokens) - 1) // seq_len) >= FEWEST_ROWS_TO_SPLIT
    ):
        # The end of the text, so that few documents are on both sides.
        cut = (rows - max(1, int(rows * config.valid_fraction))) * seq_len
        train = TextDataset(corpus, 0, cut + 1, tokenizer, seq_len, seed)
        valid = TextDataset(corpus, cut, len(corpus.tokens), tokenizer, seq_len, seed)
    else:
        train = _whole(corpus, "data.train", tokenizer, seq_len, seed)
    if valid is None and config.valid_fraction:
        log.info(
            "The data is too small to hold any out, so there is no validation. data.valid can name some."
        )
    return train, valid


def open_evaluation(source: Source, tokenizer: Tokenizer, *, seq_len: int) -> Dataset:
    """Text byte for byte, with no special token at its end but the tokenizer's own; or the replies of conversations."""
    root = cache_root(None)
    corpus = prepare(find_files(source, root), RowShapes({}), tokenizer, root, verbatim=True)
    added_eos = tokenizer.eos_id is not None and not default_special_tokens(tokenizer)[1]
    return _whole(
        corpus, str(source), tokenizer, seq_len, seed=0, stop=len(corpus.tokens) - added_eos
    )


def _whole(
    corpus: Corpus,
    name: str,
    tokenizer: Tokenizer,
    seq_len: int,
    seed: int,
    stop: int | None = None,
) -> Dataset:
    if corpus.conversations:
        return _checked(
            ChatDataset(corpus, np.ones(corpus.conversations, bool), tokenizer, seq_len, seed), name
        )
    stop = len(corpus.tokens) if stop is None else stop
    if stop < 2:
        raise UserError(f"{name} has fewer than two tokens, so there is nothing to predict.")
    return TextDataset(corpus, 0, stop, tokenizer, seq_len, seed)


def _checked(dataset: Dataset, name: str) -> Dataset:
    stats, length = dataset.stats, f"a length of {dataset.seq_len:,} tokens"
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
