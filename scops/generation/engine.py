"""Generation on token ids. Rows join and leave at every call, and the device stays one ahead."""

import logging
import operator
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from model import Transformer
from model.lora import factors_in
from scops.errors import UserError
from scops.generation.adapters import Adapter, Stack
from scops.generation.batching import (
    Features,
    Shape,
    decode_shapes,
    drafting_shapes,
    prefill_shapes,
    smallest,
)
from scops.generation.capacity import Sizes, bucket, free_memory
from scops.generation.expansion import expanded_on_a_cpu
from scops.generation.pages import PAGE
from scops.generation.programs import Setup
from scops.generation.row import MOST_LOGPROBS, Row
from scops.generation.runner import Call, Outcome, Runner
from scops.generation.sampling import Sampling
from scops.generation.scheduler import Block, Capacity, Scheduler
from scops.generation.speculation.backoff import Backoff
from scops.generation.speculation.drafter import DRAFT, Draft

logger = logging.getLogger(__name__)

MOST_ROWS = 256  # that run at once; any number may wait
SMALLEST_CACHE = 512  # tokens
SAMPLING = Features(draws=True, penalties=True, recording=True)
CPU_CACHE = 32768  # tokens that `prepare` allocates on a CPU, whose memory others need too


class Usage(NamedTuple):
    waiting: int
    running: int
    pages: int
    free_pages: int  # counting those that only hold a prefix for reuse
    preemptions: int
    drafted: int  # tokens so far
    accepted: int


@dataclass(eq=False)
class Engine:
    """A model that generates. `vocab_size` keeps it off the rows that pad many embeddings.

    It sizes its cache and compiles as its rows need, unless `prepare` has done that beforehand.
    """

    model: Transformer
    variables: Mapping[str, Any]
    vocab_size: int | None = None
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # for rows to choose from
    draft: Draft | None = None

    def __post_init__(self) -> None:
        if self.adapters and self.model.lora:
            raise UserError("adapters go on a base model, and this one has an adapter already")
        self._stack = Stack.of(self.adapters, self.model.dtype) if self.adapters else None
        model = self.model.clone(lora=self._stack.lora) if self._stack else self.model
        self._setup = Setup(model, self.vocab_size, self.draft.drafter if self.draft else None)
        self._backoff = Backoff.of(self.model, self.draft) if self.draft else None
        self._drafted = self._accepted = 0
        self._scheduler = Scheduler(Capacity(0, 0, {}, 0))
        self._runner: Runner | None = None
        self._planned: tuple[Shape, list[Block]] | None = None
        self._running: Call | None = None
        self._added: deque[Row] = deque()
        self._inboxes: dict[Row, dict[Row, None]] = {}  # for each `run`, its rows that changed
        self._lock = threading.RLock()
        self._most_rows = MOST_ROWS
        self._is_prepared = self._is_smooth = False
        self._last_shape = Shape(0, 1)
        self._wanted: tuple[int, ...] = 0, 0, 0  # the most rows, row length and tokens so far
        self._ready: tuple[list[Any], Mapping[str, Any]] = [], {}  # with the leaves it came from

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        *,
        max_tokens: int,
        stop_ids: Collection[int] = (),
    ) -> Iterator[list[list[int]]]:
        """Continue the prompts side by side. Yields each row's new ids: one, then several at once.

        A row ends with a stop id, after `max_tokens`, or when it fills the model's context.
        """
        rows = [
            Row(
                list(ids),
                self.remaining_after(ids, max_tokens),
                stop_ids,
                sampling=sampling.for_row(index),
            )
            for index, ids in enumerate(prompts)
        ]
        told = [0] * len(rows)
        for _ in self.run(rows):
            new = [row.ids[count:] for row, count in zip(rows, told, strict=True)]
            told = [count + len(ids) for count, ids in zip(told, new, strict=True)]
            yield new

    def run(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """Step until the rows have ended, and yield those that changed. Closing it aborts them."""
        inbox: dict[Row, None] = {}
        left = set(rows)
        try:
            for row in rows:
                self._inboxes[row] = inbox
                self.add(row)
            while left:
                with self._lock:
                    if not inbox:
                        self.step()
                    changed = list(inbox)
                    inbox.clear()
                if errors := [row.error for row in changed if row.error]:
                    raise UserError(errors[0])
                left -= {row for row in changed if row.finish_reason}
                if changed:
                    yield changed
        finally:
            for row in rows:
                self.abort(row)
                self._inboxes.pop(row, None)

    def add(self, row: Row) -> None:
        """Its `max_tokens` is cut to what the context has room for."""
        if row.max_tokens or len(row.prompt) != self.context:
            room = self.remaining_after(row.prompt, row.max_tokens or 1)
            row.max_tokens = min(row.max_tokens, room)
        require_in_vocabulary(row.prompt, self.model)
        if row.adapter is not None and row.adapter not in self.adapters:
            raise UserError(f"there is no adapter {row.adapter!r}")
        if not 0 <= (row.logprobs or 0) <= MOST_LOGPROBS:
            raise UserError(f"logprobs must be from 0 to {MOST_LOGPROBS}, not {row.logprobs}")
        if row.score_from is not None and row.score_from < 1:
            raise UserError("a prompt's first token has no log-probability: nothing is before it")
        vocabulary = self._setup.vocabulary
        if outside := [token for token in row.sampling.logit_bias if not 0 <= token < vocabulary]:
            raise UserError(f"logit_bias has the id {outside[0]}, which is outside the vocabulary")
        self._added.append(row)

    def abort(self, row: Row) -> None:
        """Its pages are free before the next call. Any thread may ask."""
        row.finish_reason = row.finish_reason or "abort"
        if row in self._inboxes:
            self._inboxes[row][row] = None

    def step(self) -> list[Row]:
        """Launch a call, and wait for the one before. Returns the rows that grew or ended."""
        with self._lock:
            try:
                changed = self._step()
            except BaseException:  # The plan and the device may no longer agree.
                self.release()
                raise
            for row in changed:
                self._inboxes.get(row, {})[row] = None
            return changed

    @property
    def usage(self) -> Usage:
        with self._lock:
            self._drop_ended()
            scheduler = self._scheduler
            pools = scheduler.pools.values()
            return Usage(
                sum(not row.finish_reason for row in [*scheduler.waiting, *self._added.copy()]),
                len(scheduler.running),
                sum(pool.size for pool in pools),
                sum(pool.free for pool in pools),
                scheduler.preemptions,
                self._drafted,
                self._accepted,
            )

    @property
    def is_idle(self) -> bool:
        usage = self.usage
        return not usage.waiting and not usage.running

    def prepare(
        self,
        rows: int = MOST_ROWS,
        *,
        tokens: int | None = None,
        longest: int | None = None,
        features: Features = SAMPLING,
        scores: bool = False,
        smooth: bool = False,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> None:
        """Make the cache and compile every program now, for so many `rows` at once.

        The cache holds up to `tokens`, and a row up to `longest`. `scores` is for the
        log-probabilities of prompts. With `smooth`, running rows get a turn after each chunk of a
        prompt.
        """
        with self._lock:
            self.release()
            self.limit_rows(rows)
            longest = min(filter(None, (longest, tokens, self.model.config.max_length)))
            if not tokens:
                tokens = self._most_rows * (longest + PAGE) + SMALLEST_CACHE
                tokens = min(tokens, CPU_CACHE) if jax.default_backend() == "cpu" else tokens
            capacity = self._fit(self._most_rows, longest, tokens)
            runner = self._resize(capacity, features)
            self._is_prepared, self._is_smooth = True, smooth
            self.context = capacity.longest
            shapes = decode_shapes(capacity, is_constrained=False)
            shapes += decode_shapes(capacity, is_constrained=True) if features.grammars else []
            shapes += drafting_shapes(capacity, self.draft.count) if self.draft else []
            shapes += prefill_shapes(capacity, runner.features)
            runner.warm_up(self._weights, shapes, progress, scores=scores)

    def limit_rows(self, rows: int) -> None:
        """Run at most so many at once."""
        if rows < 1:
            raise UserError(f"the most rows at once must be 1 or more, not {rows}")
        self._most_rows = min(rows, MOST_ROWS)

    def set_weights(self, variables: Mapping[str, Any]) -> None:
        """Of the same shapes, so that nothing compiles. The old ones' prefixes are forgotten."""
        self.variables, self._ready = variables, ([], {})

    def release(self) -> None:
        """Give the cache's memory back. Unfinished rows wait, and the programs stay compiled."""
        with self._lock:
            old = self._scheduler
            self._planned = self._running = None
            if self._runner:
                self._runner.memory = None
                self._scheduler = Scheduler(self._runner.capacity)
                self._scheduler.waiting = deque([*old.running, *old.waiting])
                self._scheduler.preemptions = old.preemptions

    @cached_property
    def context(self) -> int:
        """The most tokens in a row: the model's context, as far as the cache has memory."""
        longest = self.model.config.max_length
        return self._fit(1, longest, longest).longest

    def remaining_after(self, prompt: Sequence[int], max_tokens: int) -> int:
        """How many tokens may follow the prompt, which must be one that the model can read."""
        context = self.context
        if max_tokens < 1:
            raise UserError(f"the most tokens to generate must be 1 or more, not {max_tokens}")
        if len(prompt) == 0:
            raise UserError("the prompt is empty, so there is nothing to continue")
        if len(prompt) >= context:
            is_whole = context == self.model.config.max_length
            limit = "the model's context" if is_whole else "the cache, which has room for a context"
            raise UserError(f"a prompt of {len(prompt)} tokens fills {limit} of {context}")
        require_in_vocabulary(prompt, self.model)
        return min(max_tokens, context - len(prompt))

    room_after = remaining_after  # its name in 0.1.0

    @property
    def ready(self) -> Mapping[str, Any]:
        """The variables, as the programs take them."""
        leaves = jax.tree.leaves(self.variables)
        known, ready = self._ready
        if len(leaves) != len(known) or any(map(operator.is_not, leaves, known)):
            self.release()
            dtype, is_first = jnp.dtype(self.model.dtype), self._runner is None
            ready = jax.device_put(expanded_on_a_cpu(self.variables, dtype, aloud=is_first))
            if self.model.lora and "lora" in ready:
                ready = {**ready, "lora": factors_in(ready["lora"], self.model.lora, dtype)}
            self._ready = leaves, ready
        return ready

    @property
    def _weights(self) -> Mapping[str, Any]:
        adapters = {"lora": self._stack.params} if self._stack else {}
        return {**self.ready, **adapters, **self._draft_weights}

    @cached_property
    def _draft_weights(self) -> Mapping[str, Any]:
        if not (self.draft and self.draft.variables):
            return {}
        ready = expanded_on_a_cpu(self.draft.variables, jnp.dtype(self.model.dtype), aloud=False)
        return {DRAFT: jax.device_put(ready)}

    def _step(self) -> list[Row]:
        weights = self._weights
        self._drop_ended()
        self._take_added()
        if not (runner := self._runner):
            return []
        is_constrained = any(row.grammar for row in self._scheduler.running)
        changed = self._collect() if is_constrained else []
        shape, blocks = self._planned or self._plan(runner)
        self._planned = None
        # Hand over the tokens before a wait for the compiler, and first tokens before any wait.
        is_first = not (shape.is_prefill or any(block.lease.row.ids for block in blocks))
        if blocks and (changed or self._running) and (is_first or shape not in runner.compiled):
            self._planned = shape, blocks
            return changed + self._collect()
        call = runner.launch(weights, shape, blocks) if blocks else None
        changed += self._collect()
        self._running = call
        changed += [block.lease.row for block in blocks if block.lease.row.error]
        return list(dict.fromkeys(changed))

    def _plan(self, runner: Runner) -> tuple[Shape, list[Block]]:
        """Prompts come first, which fills the batch soonest. If smooth, the two take turns."""
        scheduler = self._scheduler
        decoding = [lease.row for lease in scheduler.running.values() if lease.is_decoding]
        if not (self._is_smooth and decoding and self._last_shape.is_prefill):
            shapes = prefill_shapes(runner.capacity, runner.features)
            if blocks := scheduler.prefill(shapes[-1].blocks, self._most_rows):
                self._last_shape = smallest(shapes, len(blocks))
                return self._last_shape, blocks
        shapes = self._decode_shapes(runner.capacity, decoding)
        fitting = [shape for shape in shapes if shape.blocks >= len(decoding)]
        # A larger program that is at hand serves a batch that is running out.
        is_shrinking = self._last_shape in fitting and fitting[0] not in runner.compiled
        self._last_shape = self._last_shape if is_shrinking else fitting[0]
        return self._last_shape, scheduler.decode(self._last_shape.steps, self._last_shape.drafts)

    def _decode_shapes(self, capacity: Capacity, rows: Sequence[Row]) -> list[Shape]:
        is_constrained = any(row.grammar for row in rows)
        if self._backoff and not is_constrained:
            shapes = drafting_shapes(capacity, self._backoff.drafts)
            if len(rows) <= shapes[-1].blocks and self._backoff.pays(rows):
                return shapes
        return decode_shapes(capacity, is_constrained=is_constrained)

    def _collect(self) -> list[Row]:
        call, self._running = self._running, None
        changed = []
        for outcome in call.outcomes() if call else ():
            block, row = outcome.block, outcome.block.lease.row
            if row.finish_reason or not self._scheduler.is_live(block.lease):
                continue
            row.record_scores(block.start + 1, outcome.scores)
            if block.samples:
                taken = row.accept(outcome.tokens, outcome.logprobs)
                if self.draft:
                    self._count_drafts(outcome, self.draft.count, len(taken))
                changed.append(row)
        self._drop_ended()
        return changed

    def _count_drafts(self, outcome: Outcome, drafts: int, taken: int) -> None:
        lease, rounds = outcome.block.lease, outcome.rounds
        lease.verified(len(rounds) * drafts, sum(rounds) - len(rounds))
        drafted, accepted = lease.row.acceptance.count_rounds(rounds, drafts, taken)
        lease.row.acceptance.count_guesses(sum(outcome.guessed), len(outcome.guessed))
        self._drafted += drafted
        self._accepted += accepted

    def _drop_ended(self) -> None:
        for row in [row for row in self._scheduler.running if row.finish_reason]:
            self._scheduler.remove(row)

    def _take_added(self) -> None:
        """Queue the new rows, and grow to fit them."""
        added = [self._added.popleft() for _ in range(len(self._added))]
        if not added:
            return
        self._scheduler.waiting += added
        runner = self._runner
        features = (runner.features if runner else Features()).with_those_of(added)
        capacity = runner.capacity if runner and self._is_prepared else self._grown()
        if not runner or (capacity, features) != (runner.capacity, runner.features):
            self._resize(capacity, features)
        if not self._is_prepared:
            self._cut_to(capacity.longest)

    def _cut_to(self, longest: int) -> None:
        """Memory may have shrunk since `context` was measured. A longer row would wait for ever."""
        for row in self._scheduler.waiting:
            room = longest - len(row.prompt)
            if room > len(row.ids):
                row.max_tokens = min(row.max_tokens, room)
            elif row.max_tokens > room and not row.finish_reason:
                row.fail(f"{row.length} tokens fill the cache, which now has room for {longest}")
                self.abort(row)

    def _grown(self) -> Capacity:
        rows = [*self._scheduler.running, *self._scheduler.waiting]
        lengths = sorted(len(row.prompt) + row.max_tokens for row in rows)[-self._most_rows :]
        wanted = (
            min(bucket(len(lengths), 1), self._most_rows),
            min(bucket(lengths[-1], SMALLEST_CACHE), self.context),
            bucket(sum(length + -length % PAGE for length in lengths), SMALLEST_CACHE),
        )
        before = self._wanted
        self._wanted = tuple(map(max, before, wanted))
        if self._runner and self._wanted == before:
            return self._runner.capacity
        self.release()
        return self._fit(*self._wanted)

    def _fit(self, rows: int, longest: int, tokens: int) -> Capacity:
        self._weights  # noqa: B018  The weights take their memory first.
        budget = free_memory(self.model, rows)
        sizes = Sizes.of(self.model, self.draft.drafter.stores() if self.draft else ())
        capacity = sizes.fit(budget, rows=rows, longest=longest, tokens=tokens)
        if capacity.longest < longest:
            logger.warning("There is memory for a context of %d tokens.", capacity.longest)
        return capacity

    def _resize(self, capacity: Capacity, features: Features) -> Runner:
        ranks = self._stack.ranks if self._stack else None
        self._runner = Runner(self._setup, capacity, features, ranks)
        self.release()
        return self._runner


def require_in_vocabulary(ids: ArrayLike, model: Transformer) -> None:
    """JAX would clamp a bad index without a word."""
    for token in np.asarray(ids).min(), np.asarray(ids).max():
        if not 0 <= token < model.config.vocab_size:
            raise UserError(
                f"the token id {token} is outside the model's vocabulary "
                f"of {model.config.vocab_size}"
            )
