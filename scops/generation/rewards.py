"""Calling reward functions, which have TRL's signature, and summing up what they give."""

import asyncio
import copy
import inspect
import logging
import math
import reprlib
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scops.data.problems import Problem
from scops.errors import UserError
from scops.generation.reward_files import FAILURES, RewardFunction, find_rewards, users_traceback
from scops.generation.rollouts import Rollout
from scops.text.display import block_quote

logger = logging.getLogger(__name__)

type Arguments = dict[str, Any]

# One loop for all calls, since a reward's clients and locks are bound to the first that they meet.
_LOOP = asyncio.Runner()
_LOOP_THREAD = ThreadPoolExecutor(1)  # A notebook's own thread already has a loop.


class TrainerState(NamedTuple):
    """The field of transformers' class by which rewards follow a schedule."""

    global_step: int  # steps done


@dataclass
class Reward:
    name: str
    function: RewardFunction
    has_warned: bool = False

    def __call__(self, rollouts: Sequence[Rollout], arguments: Arguments) -> list[float]:
        """NaN stands for a value that is None or not finite."""
        try:
            result = self._run(arguments)
        except FAILURES as error:
            raise UserError(self._explain(error, rollouts, arguments)) from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(rollouts):
            raise UserError(
                f"The reward {self.name} must return a list with a number for each of the "
                f"{len(rollouts)} completions, not {reprlib.repr(values)}."
            )
        return [self._number(*pair) for pair in zip(values, rollouts, strict=True)]

    def require_arguments(self, offered: Collection[str]) -> None:
        for name, parameter in inspect.signature(self.function).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if name not in offered and parameter.default is parameter.empty and not is_variadic:
                raise UserError(
                    f"The reward {self.name} takes `{name}`, but no row has such a column. "
                    f"It can take {', '.join(offered)}."
                )

    def _run(self, arguments: Arguments) -> Any:
        parameters = inspect.signature(self.function).parameters
        if not any(one.kind == one.VAR_KEYWORD for one in parameters.values()):
            arguments = {name: arguments[name] for name in arguments if name in parameters}
        result = self.function(**copy.deepcopy(arguments))  # The rows are used again.
        if not inspect.iscoroutine(result):
            return result
        return _LOOP_THREAD.submit(_LOOP.run, result).result()

    def _number(self, value: Any, rollout: Rollout) -> float:
        if value is not None and (not hasattr(value, "__float__") or np.size(value) != 1):
            raise UserError(
                f"The reward {self.name} gave {reprlib.repr(value)}, which is neither a number "
                f"nor None, for {_shown(rollout)}"
            )
        if value is not None and math.isfinite(value):
            return float(value)
        if not self.has_warned:
            self.has_warned = True
            logger.warning(
                "The reward %s gave %s. Such values are left out, and counted as missing_rewards. "
                "The first was for %s",
                *(self.name, value, _shown(rollout)),
            )
        return math.nan

    def _explain(
        self, error: BaseException, rollouts: Sequence[Rollout], arguments: Arguments
    ) -> str:
        """The function took a whole batch, so it is given each completion alone to find which."""
        heading = f"The reward {self.name} raised an error:\n{users_traceback(error)}\n"
        for index, rollout in enumerate(rollouts):
            alone = {
                name: value[index : index + 1] if isinstance(value, list) else value
                for name, value in arguments.items()
            }
            try:
                self._run(alone)
            except FAILURES as again:
                if type(again) is type(error):
                    return f"{heading}It fails on {_shown(rollout)}"
        return f"{heading}No completion fails alone. The batch began with {_shown(rollouts[0])}"


class Rewards:
    """A completion's reward is the weighted sum of the functions that give it a number."""

    def __init__(
        self,
        given: Sequence[str | RewardFunction],
        problems: Iterable[Problem],
        weights: Sequence[float] | None = None,
    ) -> None:
        if not given:
            raise UserError("No reward is named, such as numeric_answer or FILE.py:NAME.")
        if weights is not None and len(weights) != len(given):
            raise UserError(f"There are {len(given)} rewards, but {len(weights)} reward weights.")
        if weights is not None and not np.isfinite(weights).all():
            raise UserError(f"The reward weights must be finite, not {list(weights)}.")
        self._functions = [Reward(*found) for found in find_rewards(given).items()]
        self._weights = np.ones(len(given)) if weights is None else np.array(weights)
        # Of all the rows, so that every batch has the same.
        self._columns = list(dict.fromkeys(name for one in problems for name in one.columns))
        self.names = [reward.name for reward in self._functions]
        for reward in self._functions:
            reward.require_arguments(self._arguments([], 0))

    def score(self, rollouts: Sequence[Rollout], steps_done: int = 0) -> np.ndarray:
        """[rollouts, functions], with NaN where a function gave no finite number."""
        arguments = self._arguments(rollouts, steps_done)
        return np.array([reward(rollouts, arguments) for reward in self._functions]).T

    def totals(self, scores: np.ndarray) -> np.ndarray:
        """NaN for a completion that no function scored: a zero would punish or favour it."""
        sums = np.nansum(scores * self._weights, axis=1)
        return np.where(np.isnan(scores).all(axis=1), np.nan, sums)

    def metrics(self, rollouts: Sequence[Rollout], scores: np.ndarray) -> dict[str, float]:
        """A mean is over the completions that have a number, and is left out if none has."""
        totals = self.totals(scores)
        columns = {"reward": totals}
        columns |= {f"reward/{name}": scores[:, index] for index, name in enumerate(self.names)}
        return {
            **{
                name: float(np.nanmean(values))
                for name, values in columns.items()
                if not np.isnan(values).all()
            },
            "completion_tokens": float(np.mean([len(rollout.ids) for rollout in rollouts])),
            "cut_completions": sum(rollout.is_cut for rollout in rollouts),
            "missing_rewards": int(np.isnan(scores).sum()),
            "unscored_completions": int(np.isnan(totals).sum()),
        }

    def samples(self, rollouts: Sequence[Rollout], scores: np.ndarray) -> list[dict[str, Any]]:
        """For lines of JSON, which has no NaN."""
        table = np.column_stack([self.totals(scores), scores])
        values = np.where(np.isnan(table), None, table).tolist()  # type: ignore[call-overload]
        return [
            {
                "row": rollout.question.problem.place,
                "prompt": _prompt(rollout),
                "completion": rollout.text,
                "cut": rollout.is_cut,
                "reward": total,
                "rewards": dict(zip(self.names, parts, strict=True)),
            }
            for rollout, (total, *parts) in zip(rollouts, values, strict=False)
        ]

    def _arguments(self, rollouts: Sequence[Rollout], steps_done: int) -> Arguments:
        rows = [rollout.question.problem.columns for rollout in rollouts]
        return {
            **{name: [row.get(name) for row in rows] for name in self._columns},
            "prompts": [_prompt(rollout) for rollout in rollouts],
            "completions": [_completion(rollout) for rollout in rollouts],
            "completion_ids": [rollout.ids for rollout in rollouts],
            "trainer_state": TrainerState(steps_done),
        }


def _prompt(rollout: Rollout) -> Any:
    prompt = rollout.question.problem.prompt
    return prompt if isinstance(prompt, str) else prompt.messages


def _completion(rollout: Rollout) -> Any:
    """As in TRL: a text after a text, and a list of one message after a conversation."""
    if not rollout.question.prompt.is_chat:
        return rollout.text
    calls = {"tool_calls": rollout.tool_calls} if rollout.tool_calls else {}
    return [{"role": "assistant", "content": rollout.text, **calls}]


def _shown(rollout: Rollout) -> str:
    text = block_quote(f"⟦{rollout.text}⟧")
    return f"this completion of {rollout.question.problem.place}:\n{text}"
