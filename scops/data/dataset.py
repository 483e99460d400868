"""Rows of one length over a corpus, in batches that depend on the seed and the step alone."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np

from scops.data.corpus import Corpus
from scops.data.order import shuffled
from scops.data.packing import pack
from scops.text import Tokenizer


class Batch(NamedTuple):
    """Arrays of [rows, seq_len], in the order that `Transformer.loss` takes them."""

    tokens: np.ndarray
    targets: np.ndarray
    mask: np.ndarray
    positions: np.ndarray | None = None
    segment_ids: np.ndarray | None = None  # -1 for padding

    def count_tokens(self) -> int:
        """Less the padding."""
        return self.tokens.size if self.segment_ids is None else int((self.segment_ids >= 0).sum())


@dataclass(frozen=True)
class Stats:
    examples: int  # windows of text, conversations, or pairs
    tokens: int  # that the model reads in one pass
    targets: int
    dropped: int  # examples with no target, to begin with or once cut to seq_len
    truncated: int  # examples that were cut and kept
    fill: float  # the share of the rows that is not padding


class Dataset(ABC):
    chat: bool
    rows: int
    stats: Stats
    fingerprint: str  # of the tokens and their layout; neither the seed nor a path enters it
    # Whether the data holds anything that was read otherwise when runs of format 1 were written.
    # If not, such a run with another fingerprint was trained on other files.
    corrected = False

    def __init__(self, tokenizer: Tokenizer, seq_len: int, seed: int) -> None:
        self._tokenizer = tokenizer
        self._seed = seed
        self.seq_len = seq_len
        self.width = seq_len  # of a row
        self.template_kwargs: dict[str, Any] = {}  # those that all replies are trained under

    def batch(self, step: int, batch_size: int, rows: slice = slice(None)) -> Batch:
        """The `rows` of a step's batch. Steps count from 0, and each epoch is shuffled anew."""
        return self.draw(step * batch_size + np.arange(batch_size)[rows])

    def draw(self, numbers: np.ndarray) -> Batch:
        """The rows that have these numbers in the endless stream of epochs."""
        return self.gather(shuffled(numbers, self.rows, self._seed).tolist(), len(numbers))

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """Every row once, in order. The last batch is filled up with padding."""
        for rows in batched(range(self.rows), batch_size):
            yield self.gather(list(rows), batch_size)

    def example(self) -> list[tuple[str, bool]]:
        """The first example, as spans of text and whether each is a target."""
        return self._spans(0, starts_with_target=not self.chat)

    def _spans(self, segment: int, *, starts_with_target: bool) -> list[tuple[str, bool]]:
        batch = self.gather([0], 1)
        own = batch.mask if batch.segment_ids is None else batch.segment_ids == segment
        ids = [int(batch.tokens[own][0]), *batch.targets[own].tolist()]
        flags = [starts_with_target, *batch.mask[own].tolist()]
        starts = [0, *np.flatnonzero(np.diff(flags)) + 1]
        # Decoded alone, a span could lose its leading space.
        texts = [self._tokenizer.decode(ids[:end]) for end in (*starts, len(ids))]
        spans = (text[len(earlier) :] for earlier, text in pairwise(texts))
        return [(span, flags[start]) for span, start in zip(spans, starts, strict=True)]

    @abstractmethod
    def gather(self, rows: list[int], size: int) -> Batch:
        """These rows, then padding up to `size`."""

    def _zeros(self, size: int, dtype: type = np.int32) -> np.ndarray:
        return np.zeros((size, self.width), dtype)


class TextDataset(Dataset):
    """The corpus's `spans`, joined and cut into windows. Each token but the first is a target."""

    chat = False
    segmented = False  # whether its batches have the fields of packed ones, to be mixed with them

    def __init__(
        self, corpus: Corpus, spans: np.ndarray, tokenizer: Tokenizer, seq_len: int, seed: int
    ) -> None:
        super().__init__(tokenizer, seq_len, seed)
        self._tokens = corpus.tokens
        self._ends = np.cumsum(spans[:, 1] - spans[:, 0])  # of the spans, once joined
        self._shifts = spans[:, 1] - self._ends
        targets = max(int(self._ends[-1]) - 1, 0)
        self.rows = -(-targets // seq_len)
        self.stats = Stats(self.rows, targets, targets, 0, 0, targets / max(self.rows * seq_len, 1))
        self.fingerprint = _fingerprint(corpus, [seq_len, *spans.flat])

    def gather(self, rows: list[int], size: int) -> Batch:
        tokens, targets, mask = self._zeros(size), self._zeros(size), self._zeros(size, bool)
        for slot, row in enumerate(rows):
            start = row * self.seq_len
            places = np.arange(start, min(start + self.seq_len + 1, self._ends[-1]))
            spans = np.searchsorted(self._ends, places, side="right")
            window = self._tokens[places + self._shifts[spans]]
            filled = slot, slice(len(window) - 1)
            tokens[filled] = window[:-1]
            targets[filled] = window[1:]
            mask[filled] = True
        if not self.segmented:
            return Batch(tokens, targets, mask)
        positions = np.arange(self.width, dtype=np.int32) * mask
        return Batch(tokens, targets, mask, positions, mask.astype(np.int32) - 1)


class ChatDataset(Dataset):
    """The examples of the `chosen` conversations, packed so that none sees another."""

    SIDES = 1  # examples that count as one, and stay together in a row

    def __init__(
        self, corpus: Corpus, chosen: np.ndarray, tokenizer: Tokenizer, seq_len: int, seed: int
    ) -> None:
        super().__init__(tokenizer, seq_len, seed)
        self._corpus = corpus
        self.chat = not corpus.has_text_pairs
        self.width = self.SIDES * seq_len
        self.template_kwargs = corpus.template_kwargs
        mine = chosen[corpus.examples["row"]]
        examples = corpus.examples[mine]
        starts = (np.cumsum(corpus.examples["length"]) - corpus.examples["length"])[mine]

        # An example's last token is a target only, so it takes one place fewer than it has tokens.
        places, targets = examples["length"] - 1, examples["targets"]
        too_long = places > seq_len
        for index in np.flatnonzero(too_long):
            kept = np.flatnonzero(corpus.is_target[starts[index] : starts[index] + seq_len + 1])
            places[index], targets[index] = kept.max(initial=0), len(kept)
        usable = targets > 0
        self._starts, self._places = starts[usable], places[usable]

        together = np.arange(len(self._places)).reshape(-1, self.SIDES)
        layout = pack(self._places[together].sum(axis=1), self.width)
        self.rows = len(layout)
        self._packed = together[[index for row in layout for index in row]].ravel()
        self._bounds = np.cumsum([0, *map(len, layout)]) * self.SIDES
        tokens = int(self._places.sum())
        without_reply = chosen.sum() - len(np.unique(examples["row"]))
        self.stats = Stats(
            examples=len(together),
            tokens=tokens,
            targets=int(targets.sum()),
            dropped=int(without_reply + (~usable).sum()),
            truncated=int(too_long[usable][together].any(axis=1).sum()),
            fill=tokens / max(self.rows * self.width, 1),
        )
        self.fingerprint = _fingerprint(
            corpus, np.concat([[seq_len], self._starts[self._packed], self._bounds])
        )

    def gather(self, rows: list[int], size: int) -> Batch:
        tokens, targets, mask = self._zeros(size), self._zeros(size), self._zeros(size, bool)
        positions, segment_ids = self._zeros(size), self._zeros(size) - 1
        corpus = self._corpus
        for slot, row in enumerate(rows):
            at = 0
            for segment, example in enumerate(self._packed[slice(*self._bounds[row : row + 2])]):
                start, length = self._starts[example], self._places[example]
                filled = slot, slice(at, at + length)
                tokens[filled] = corpus.tokens[start:][:length]
                targets[filled] = corpus.tokens[start + 1 :][:length]
                mask[filled] = corpus.is_target[start + 1 :][:length]
                positions[filled] = np.arange(length)
                segment_ids[filled] = segment
                at += length
        return Batch(tokens, targets, mask, positions, segment_ids)


class PairDataset(ChatDataset):
    """Each side may have `seq_len` tokens, so a row has twice as many.

    Segment 2k of a row is the chosen side of its pair k, and segment 2k + 1 the rejected.
    """

    SIDES = 2

    def example(self) -> list[tuple[str, bool]]:
        chosen, rejected = (self._spans(side, starts_with_target=False) for side in range(2))
        return [("Chosen:\n", False), *chosen, ("\n\nRejected:\n", False), *rejected]


def _fingerprint(corpus: Corpus, layout: np.ndarray | list[int]) -> str:
    content = corpus.digest.encode() + np.asarray(layout, "<i8").tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
