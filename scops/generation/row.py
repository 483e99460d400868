"""One sequence of a batch. This is the only place that decides when a sequence ends."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from scops.generation.sampling import NOT_FINITE
from scops.generation.text_stream import TextStream


@dataclass
class Row:
    """It ends at a stop id, at a stop string of its `text`, or with `max_tokens` ids."""

    prompt: list[int]
    max_tokens: int
    stop_ids: Collection[int] = ()
    text: TextStream | None = None
    ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    arrivals: list[tuple[int, float]] = field(default_factory=list)  # ids so far, and the clock

    def accept(self, sampled: list[int]) -> list[int]:
        """Take the sampled ids up to the row's end, and return those."""
        now = time.perf_counter()
        start = len(self.ids)
        for token in sampled:
            if not self.finish_reason:
                self._append(token)
        if accepted := self.ids[start:]:
            self.arrivals.append((len(self.ids), now))
        return accepted

    def _append(self, token: int) -> None:
        self.ids.append(token)
        is_stop_id = token in self.stop_ids or token == NOT_FINITE
        if self.text and not is_stop_id:
            self.text.add(token)
        if is_stop_id or (self.text and self.text.stopped):
            self.finish_reason = "stop"
        elif len(self.ids) == self.max_tokens:
            self.finish_reason = "length"
        if self.text and self.finish_reason:
            self.text.finish()
