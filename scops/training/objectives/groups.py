"""GRPO's batches: groups of completions, sampled from the weights that are being trained."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from scops.data.order import Interleaving, shuffled
from scops.data.problems import Problem, open_problems
from scops.errors import UserError
from scops.generation.rewards import Rewards
from scops.generation.rollouts import Question, Rollout, ask
from scops.generation.sampling import Sampling
from scops.text.conversation import Conversation, shared_kwargs
from scops.text.display import printable
from scops.training import cluster
from scops.training.batches import EXAMPLE_CHARACTERS, BatchSource, Current, Draw, Validation
from scops.training.objectives.advantages import Completions, count_equal_groups, packed
from scops.training.objectives.policy import Policy
from scops.training.objectives.task import Setup
from scops.training.placement import own_rows

logger = logging.getLogger(__name__)

LENGTH_UNIT = 128  # of a row, for the attention kernel's tiles
VALID_SAMPLES = 8


class Groups(BatchSource):
    is_live = True

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self._setup = setup
        self._settings = settings = config.objective
        train, valid = open_problems(config.data, setup.exclude)
        problems = itertools.chain(*train.values(), *valid.values())
        given: list[Any] = [*settings.rewards, *setup.rewards]
        self._rewards = Rewards(given, problems, settings.reward_weights)

        most = config.train.valid_batches * config.train.batch_size
        self._train = [self._fitting(name, train[name]) for name in train]
        self._valid = {name: self._fitting(name, valid[name][:most]) for name in valid if most}
        weights = [source.weight for source in config.data.sources] or [1.0]
        self._turns = Interleaving(weights)
        self._draw: Draw | None = None
        self._steps_done = 0

        trained = list(itertools.chain(*self._train))
        asked = itertools.chain(trained, *self._valid.values())
        longest = max(len(question.prompt.ids) for question in asked)
        self._policy = Policy(setup, longest)
        units = -(-(longest + settings.max_tokens - 1) // LENGTH_UNIT)
        self._length = min(units * LENGTH_UNIT, config.data.seq_len)

        self.period = settings.iterations
        self.rows = len(trained) * settings.group_size * settings.iterations
        self.validates = bool(self._valid)
        chats = [one.prompt for one, _ in trained if isinstance(one.prompt, Conversation)]
        self.chat = bool(chats)
        shared = shared_kwargs([chat.template_kwargs for chat in chats])
        self.template_kwargs = {**setup.tokenizer.template_defaults, **shared}
        # Not of the other columns or the rewards, so that a mistake in those can be put right.
        order = [[one.problem.identity for one in source] for source in self._train]
        layout = [order, weights, settings.group_size, settings.iterations]
        self.fingerprint = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]

    def shapes(self) -> Completions:
        return Completions.empty(self._setup.config.train.batch_size, self._length)

    def draw(self, step: int, current: Current) -> Draw:
        number, iteration = divmod(step - 1, self.period)
        self._steps_done = step  # by the time of any validation
        if iteration and self._draw:
            return self._draw
        config, settings = self._setup.config, self._settings
        size = config.train.batch_size
        seeds = np.random.SeedSequence([config.seed, number]).generate_state(size).tolist()
        samplings = [Sampling(settings.temperature, seed=seed) for seed in seeds]
        questions = self._questions(number, size // settings.group_size)
        rollouts, scores = self._rewarded(current, questions, samplings, step - 1)

        rewards = self._rewards.totals(scores).reshape(-1, settings.group_size)
        batch = packed(rollouts, rewards, settings, self._length, config.train.accumulation)
        own = jax.tree.map(itemgetter(own_rows(size, self._setup.mesh)), batch)
        metrics = self._rewards.metrics(rollouts, scores)
        metrics["equal_groups"] = count_equal_groups(rewards)
        samples = self._rewards.samples(rollouts[: settings.group_size], scores)
        self._draw = Draw(own, int((own.segment_ids >= 0).sum()), metrics, samples)
        return self._draw

    def validate(self, current: Current) -> Validation:
        """Greedy, as `scops eval` is."""
        questions = list(itertools.chain(*self._valid.values()))
        greedy = [Sampling()] * len(questions)
        rollouts, scores = self._rewarded(current, questions, greedy, self._steps_done)
        metrics = self._rewards.metrics(rollouts, scores)
        if len(self._valid) > 1:
            ends = np.cumsum([len(source) for source in self._valid.values()])
            parts = np.split(self._rewards.totals(scores), ends[:-1])
            for name, totals in zip(self._valid, parts, strict=True):
                if not np.isnan(totals).all():
                    metrics[f"reward/{name}"] = float(np.nanmean(totals))
        return Validation(metrics, self._rewards.samples(rollouts[:VALID_SAMPLES], scores))

    def describe(self) -> Sequence[str]:
        problem, prompt = self._train[0][0]
        return [
            f"The first prompt, {problem.place}, with the columns {', '.join(problem.columns)}:\n",
            printable(self._setup.tokenizer.decode(prompt.ids)[:EXAMPLE_CHARACTERS]),
            "",
            f"Training data: {sum(map(len, self._train)):,} prompts.",
            f"Validation data: {sum(map(len, self._valid.values())):,} prompts.",
            f"Rewards: {', '.join(self._rewards.names)}.",
        ]

    def _fitting(self, name: str, problems: list[Problem]) -> list[Question]:
        """A prompt that was cut would ask something else, so one that is too long is left out."""
        setup = self._setup
        context = min(setup.config.data.seq_len, setup.model.config.max_length)
        room = context - self._settings.max_tokens
        questions = ask(problems, setup.tokenizer)
        too_long = [problem.place for problem, prompt in questions if len(prompt.ids) > room]
        reason = (
            f"with objective.max_tokens={self._settings.max_tokens} after it, a prompt must fit "
            f"in {context} tokens, the lesser of data.seq_len and the model's context"
        )
        if len(too_long) == len(questions):
            raise UserError(f"Every prompt of {name} is too long: {reason}.")
        if too_long:
            logger.warning("Left out %d prompts, first %s: %s.", len(too_long), too_long[0], reason)
        return [question for question in questions if len(question.prompt.ids) <= room]

    def _questions(self, number: int, count: int) -> list[Question]:
        """Those of a batch, which count from 0."""
        questions = []
        for source, draw in zip(*self._turns.at(number * count + np.arange(count)), strict=True):
            own = self._train[source]
            questions.append(own[shuffled(draw[None], len(own), self._setup.config.seed).item()])
        return questions

    def _rewarded(
        self, current: Current, questions: list[Question], samplings: list[Sampling], steps: int
    ) -> tuple[list[Rollout], np.ndarray]:
        """A group for each question. Each process samples and scores its share of whole groups."""
        size = len(samplings) // len(questions)
        repeated = [question for question in questions for _ in range(size)]
        first, last = (
            size * (len(questions) * index // jax.process_count())
            for index in (jax.process_index(), jax.process_index() + 1)
        )
        variables = current.variables()

        def own_share() -> list[Any]:
            if first == last:
                return []
            own = self._policy.roll_out(variables, repeated[first:last], samplings[first:last])
            scores = self._rewards.score(own, steps).tolist()
            return [(rollout[1:], score) for rollout, score in zip(own, scores, strict=True)]

        fields, scores = zip(*itertools.chain(*cluster.gather(own_share)), strict=True)
        rollouts = [Rollout(one, *rest) for one, rest in zip(repeated, fields, strict=True)]
        return rollouts, np.array(scores)
