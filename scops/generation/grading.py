"""How well a model answers: it replies to each row of a file, and reward functions judge it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scops.bars import progress_bar
from scops.data.cache import cache_root
from scops.data.problems import read_problems
from scops.data.sources import find_files
from scops.errors import UserError
from scops.generation.engine import Engine
from scops.generation.reward_files import RewardFunction
from scops.generation.rewards import Rewards
from scops.generation.rollouts import ask, roll_out
from scops.generation.sampling import Sampling
from scops.text import Tokenizer

MOST_SAMPLES = 1024  # of one prompt


class Grades(NamedTuple):
    prompts: int
    metrics: dict[str, float]  # by the names that GRPO logs
    completions: list[dict[str, Any]]  # as the lines of a run's `samples.jsonl`


def grade(
    engine: Engine,
    tokenizer: Tokenizer,
    path: str,
    functions: Sequence[str | RewardFunction],
    *,
    weights: Sequence[float] | None,
    sampling: Sampling,
    samples: int,
    max_tokens: int,
    fields: Mapping[str, str] | None,
    tools: object,
    template_kwargs: Mapping[str, Any],
) -> Grades:
    """Completion i draws from `sampling.seed + i`."""
    if not 1 <= samples <= MOST_SAMPLES:
        raise UserError(f"samples must be from 1 to {MOST_SAMPLES}, not {samples}")
    if samples > 1 and not sampling.temperature:
        raise UserError("greedy samples would all be the same: give a temperature")
    problems = read_problems(find_files(path, cache_root(None)), fields)
    rewards = Rewards(functions, problems, weights)
    questions = ask(problems, tokenizer, tools, template_kwargs)
    repeated = [question for question in questions for _ in range(samples)]
    samplings = [sampling.for_row(index) for index in range(len(repeated))]

    with progress_bar() as bar:
        task = bar.add_task("Generating", total=len(repeated))
        rollouts = roll_out(
            engine, tokenizer, repeated, samplings, max_tokens, lambda n: bar.advance(task, n)
        )
    scores = rewards.score(rollouts)
    metrics = rewards.metrics(rollouts, scores)
    if "reward" not in metrics:
        raise UserError(f"No reward gave a number for any completion of {path}.")
    return Grades(len(problems), metrics, rewards.samples(rollouts, scores))
