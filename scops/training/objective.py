"""What a run minimizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from model import Transformer
from scops.data import Batch

Variables = dict[str, Any]
Metrics = dict[str, jax.Array]
# A user's own: a scalar that is the sum over the batch's targets, not their mean.
Loss = Callable[[Transformer, Variables, Batch], Any]


@dataclass(frozen=True)
class Objective:
    """A loss and its metrics, as sums over a batch's rows, and the count that makes them means.

    The step adds the sums of its micro-batches and devices, and divides once. The divisor depends
    on the batch alone, so no way of splitting a step changes the weight of a row.
    """

    name: str  # A run resumes only under the same one.
    sums: Callable[[Transformer, Variables, Batch], Metrics]  # "loss", and whatever else to log
    divisor: Callable[[Batch], Any]
    validation: "Objective | None" = None  # what validation measures, if not this objective


def _cross_entropy(model: Transformer, variables: Variables, batch: Batch) -> Metrics:
    loss: Any = model.apply(variables, *batch, method="loss")
    return {"loss": loss}


def _count_targets(batch: Batch) -> Any:
    return batch.mask.sum()


SFT = Objective("cross-entropy", _cross_entropy, _count_targets)  # and pretraining


def own_objective(loss: Loss) -> Objective:
    """It validates on the cross-entropy, so that runs with different losses compare."""
    return Objective("your own", lambda *inputs: {"loss": loss(*inputs)}, _count_targets, SFT)
