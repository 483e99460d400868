"""From rewarded completions to GRPO's batch, on the host, where every group is still whole."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from scops.config import ObjectiveConfig
from scops.data.packing import pack
from scops.generation.rollouts import Rollout

LEAST_DEVIATION = 1e-4  # as in TRL


class Completions(NamedTuple):
    """Arrays of [rows, length]. The last four are zero but at a completion's tokens."""

    tokens: np.ndarray
    targets: np.ndarray
    positions: np.ndarray
    segment_ids: np.ndarray  # -1 for padding
    mask: np.ndarray
    sampler_log_probs: np.ndarray
    advantages: np.ndarray
    weights: np.ndarray  # of each token's loss in the mean over all of them

    @classmethod
    def empty(cls, rows: int, length: int) -> Self:
        kinds = [np.int32] * 4 + [bool] + [np.float32] * 3
        batch = cls(*(np.zeros((rows, length), kind) for kind in kinds))
        batch.segment_ids[:] = -1
        return batch


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Of rewards [groups, group size]. A NaN has no advantage, and no part in the others'."""
    known = np.ma.masked_invalid(rewards)
    centred = known - known.mean(axis=1, keepdims=True)
    if scale != "none":
        deviation = known.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True)
        centred /= deviation + LEAST_DEVIATION
    return centred.filled(0)


def count_equal_groups(rewards: np.ndarray) -> int:
    """Those that teach nothing, since no completion is better than another."""
    spreads = np.ma.ptp(np.ma.masked_invalid(rewards), axis=1)
    return int((spreads.filled(0) == 0).sum())


def packed(
    rollouts: Sequence[Rollout],
    rewards: np.ndarray,
    settings: ObjectiveConfig,
    length: int,
    accumulation: int,
) -> Completions:
    """A row for each rollout, of which packing leaves the last micro-batches empty."""
    gains = advantages(rewards, settings.scale_rewards).ravel()
    counts = np.array([len(one.ids) for one in rollouts])
    kept = np.flatnonzero([not (settings.mask_truncated and one.is_cut) for one in rollouts])
    weights = _token_weights(counts, int(counts[kept].sum()), settings)
    # A last token is a target only.
    places = counts - 1 + [len(one.question.prompt.ids) for one in rollouts]

    batch = Completions.empty(len(rollouts), length)
    # `Step` deals the rows out to its micro-batches in turn.
    by_micro_batch = np.arange(len(rollouts)).reshape(-1, accumulation).T.ravel()
    for row, members in zip(by_micro_batch, pack(places[kept], length), strict=False):
        end = 0
        for segment, index in enumerate(kept[members]):
            rollout = rollouts[index]
            ids = rollout.question.prompt.ids + rollout.ids
            end += places[index]
            whole = row, slice(end - places[index], end)
            batch.tokens[whole] = ids[:-1]
            batch.targets[whole] = ids[1:]
            batch.positions[whole] = np.arange(places[index])
            batch.segment_ids[whole] = segment
            completion = row, slice(end - counts[index], end)
            batch.mask[completion] = True
            batch.sampler_log_probs[completion] = rollout.log_probs
            batch.advantages[completion] = gains[index]
            batch.weights[completion] = weights[index]
    return batch


def _token_weights(counts: np.ndarray, trained: int, settings: ObjectiveConfig) -> np.ndarray:
    """For each completion, what turns a mean over the `trained` tokens into the `loss_type`'s."""
    mean = trained / len(counts)
    lengths = {"dapo": mean or 1, "grpo": counts, "dr_grpo": settings.max_tokens}
    return np.full(len(counts), mean) / lengths[settings.loss_type]
