"""Whether the next call should draft.

A round's cost is estimated and not timed. Its programs round differently from plain decoding's, so
with a clock in the choice, a seed would no longer repeat a reply in 16 bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from model import Transformer
from scops.generation.capacity import Sizes
from scops.generation.pages import PAGE
from scops.generation.row import Row
from scops.generation.speculation.drafter import Draft

# What verifying adds to a pass of one token, and what each further token of a pass adds. They
# follow from the speed of batches: the 8b's on an H100, and SmolLM2's on a CPU.
ON_A_GPU = 0.2, 0.007
ON_A_CPU = 0.0, 0.35
WITH_EXPERTS = 0.1  # more for each draft, which brings other experts to read
SMALL_IS_SLOW = 1.5  # A drafter uses the device less well than its model does.


class Backoff(NamedTuple):
    """Its costs are in plain steps of a short row."""

    drafts: int
    overhead: float  # of a round: the drafter's passes, and the experts that its drafts bring
    attention: float  # for each token in the cache, which every draft reads again
    is_on: bool

    @classmethod
    def of(cls, model: Transformer, draft: Draft) -> "Backoff":
        flops = model.config.flops_per_token(1)
        passes = draft.count + 1  # The last follows the accepted tokens.
        drafting = passes * SMALL_IS_SLOW * draft.drafter.flops_per_token() / flops
        experts = WITH_EXPERTS * draft.count if model.config.experts else 0
        weights = flops / 6  # in bytes, as if each took one
        attention = Sizes.of(model).pages.get(0, 0) / PAGE / weights
        return cls(draft.count, drafting + experts, attention, draft.backs_off)

    @property
    def can_pay(self) -> bool:
        """Whether `pays` would hold if every guess were right. The rows cancel out of that."""
        fixed, per_token = _verifying_costs()
        return fixed + self.overhead < self.drafts * (1 - per_token)

    def pays(self, rows: Sequence[Row]) -> bool:
        """Whether a round should give these rows more tokens than plain steps in the same time."""
        if not self.is_on:
            return True
        fixed, per_token = _verifying_costs()
        attention = self.attention * sum(row.length for row in rows)

        def cost(places: int) -> float:
            return 1 + per_token * (places * len(rows) - 1) + places * attention

        steps = (cost(self.drafts + 1) + fixed + self.overhead) / cost(1)
        return sum(row.acceptance.expected_tokens(self.drafts) for row in rows) > steps * len(rows)


def _verifying_costs() -> tuple[float, float]:
    return ON_A_CPU if jax.default_backend() == "cpu" else ON_A_GPU
