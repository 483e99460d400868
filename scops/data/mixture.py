"""Datasets that take turns, each as often as its weight says."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from scops.data.dataset import Batch, Dataset, Stats
from scops.data.order import Interleaving, shuffled
from scops.text import Tokenizer
from scops.text.conversation import shared_kwargs


class Mixture(Dataset):
    """Its rows are those of its sources, end to end. Each source goes through its own epochs."""

    def __init__(
        self,
        sources: Mapping[str, Dataset],
        weights: Mapping[str, float],
        tokenizer: Tokenizer,
        seed: int,
    ) -> None:
        self._datasets = datasets = list(sources.values())
        super().__init__(tokenizer, datasets[0].seq_len, seed)
        self._turns = Interleaving([weights[name] for name in sources])
        self._starts = np.cumsum([0, *(data.rows for data in datasets)])
        self.width = datasets[0].width
        self.sources = dict(sources)
        self.shares = dict(zip(sources, self._turns.shares.tolist(), strict=True))
        self.rows = int(self._starts[-1])
        self.chat = any(data.chat for data in datasets)

        self.template_kwargs = shared_kwargs([one.template_kwargs for one in datasets if one.chat])
        totals: dict[str, Any] = {
            name: sum(vars(data.stats)[name] for data in datasets)
            for name in vars(datasets[0].stats)
        }
        totals["fill"] = totals["tokens"] / (self.rows * self.width)
        self.stats = Stats(**totals)
        identity = [data.fingerprint for data in datasets], self._turns.turns.tolist()
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def draw(self, numbers: np.ndarray) -> Batch:
        sources, rows = self._turns.at(numbers)
        for index in np.unique(sources).tolist():
            seed = self._seed + (index << 32)  # Sources of one size are not shuffled alike.
            own = shuffled(rows[sources == index], self._datasets[index].rows, seed)
            rows[sources == index] = self._starts[index] + own
        return self.gather(rows.tolist(), len(numbers))

    def example(self) -> list[tuple[str, bool]]:
        return self._datasets[0].example()

    def gather(self, rows: list[int], size: int) -> Batch:
        batch = self._datasets[0].gather([], size)
        sources = np.searchsorted(self._starts, rows, side="right") - 1
        for index in np.unique(sources).tolist():
            slots = np.flatnonzero(sources == index)
            own = np.take(rows, slots) - self._starts[index]
            part = self._datasets[index].gather(own.tolist(), len(own))
            for whole, some in zip(batch, part, strict=True):
                if whole is not None:
                    whole[slots] = some
        return batch
