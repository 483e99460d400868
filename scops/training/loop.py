"""The training loop. The host stays one step ahead of the device, which waits only to validate, to
save, or for a batch that is made from its own weights.
"""

import contextlib
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from scops.errors import UserError
from scops.training import cluster
from scops.training.batches import Draw
from scops.training.diagnosis import first_non_finite
from scops.training.folder import RunFolder
from scops.training.job import Job
from scops.training.memory import CompiledStep
from scops.training.metrics import known
from scops.training.objective import Rows
from scops.training.observing import CurrentModel, Snapshot
from scops.training.placement import all_gather, send
from scops.training.reporting import Reporter
from scops.training.saving import Saver, last_good, restore
from scops.training.signals import deferring_signals
from scops.training.step import Outcome, TrainState

logger = logging.getLogger(__name__)

PATIENCE = 10  # non-finite steps in a row that end a run


class Callbacks(NamedTuple):
    """They run in the first process."""

    on_step: Callable[[int, dict[str, float]], object] | None = None
    on_validation: Callable[[Snapshot], object] | None = None


class _InFlight(NamedTuple):
    """A step that the device has been given."""

    step: int
    draw: Draw
    batch: Rows  # on the device
    outcome: Future[tuple[Outcome, float]]
    news: Any  # from each process: the tokens in its rows, and the signal it has received, or 0


def _await(outcome: Outcome) -> tuple[Outcome, float]:
    """A step's outcome and its time of ending, which the main thread may be too busy to note."""
    jax.block_until_ready(outcome)
    ended = time.perf_counter()  # The copy to the host may have to wait for the next step's.
    return jax.device_get(outcome), ended


class Loop:
    def __init__(
        self, job: Job, compiled: CompiledStep, folder: RunFolder, start: int, callbacks: Callbacks
    ) -> None:
        self.job = job
        self.compiled = compiled
        self.folder = folder
        self.callbacks = callbacks
        checkpoint = folder.checkpoints.at(start)
        state = restore(job, checkpoint) if start else job.initial_state()
        self.state: TrainState = jax.block_until_ready(state)
        self.step = start  # the last that was launched, whose result `state` is
        self.saved_step = start
        self.in_flight: deque[_InFlight] = deque()
        self.current = CurrentModel(job, lambda: self.state.weights)
        self.saver = Saver(folder, job.config.checkpoint.keep, job.stable_step)
        self.reporter = Reporter(job, folder, start, checkpoint.progress["tokens"] if start else 0)
        self.signal = 0
        self.has_failed = False  # in a user's code, none of which runs after that

    def run(self) -> None:
        with (
            self.reporter.opened(),  # First, since a tracker may set its own handlers of signals.
            deferring_signals() as signals,
            contextlib.closing(self.saver),
            ThreadPoolExecutor(1) as watcher,
        ):
            try:
                self._train(signals, watcher)
            except Exception:
                if self.has_failed:
                    self._rescue()
                raise
            cluster.together(self.saver.wait)
        if self.step < self.job.steps:
            logger.warning("Stopped at step %d, and saved. The same command resumes.", self.step)
            raise SystemExit(128 + self.signal)

    def _train(self, signals: list[int], watcher: ThreadPoolExecutor) -> None:
        job = self.job
        if self.step == 0 and job.validates_at(0):
            self.reporter.write({"step": 0, "tokens": 0} | self._validate())
            self._observe()
        for step, draw, batch in self._draws():
            self.state, outcome = self.compiled.run(self.state, job.frozen, batch)
            self.step = step
            news = all_gather([draw.tokens, max(signals, default=0)], job.mesh)
            awaited = watcher.submit(_await, outcome)
            self.in_flight.append(_InFlight(step, draw, batch, awaited, news))
            self._finish_steps(leaving=1)  # Only now, when the device has this one to go on with.

            # Several processes must stop at the same step, so they go by the news.
            if signals and jax.process_count() == 1:
                self.signal = signals[0]
            stopping = bool(self.signal) and step % job.batches.period == 0
            saving = stopping or job.saves_at(step)
            if saving or job.validates_at(step) or job.batches.is_live:
                self._finish_steps()
            # Weights that give non-finite values must not push the last good checkpoint out.
            if saving and (stopping or step == job.steps or not outcome.failures):
                self._save()
            if stopping:
                break
            if job.validates_at(step):
                self._observe()

    def _draws(self) -> Iterator[tuple[int, Draw, Rows]]:
        """Unless it needs the weights, each is on its way to the device while another is used."""
        source = self.job.batches

        def fetch(step: int) -> tuple[int, Draw, Rows]:
            if source.is_live or jax.process_count() == 1:
                draw = self._call(lambda: source.draw(step, self.current))
            else:  # To agree on a failure, the processes would have to wait for their devices.
                draw = source.draw(step, self.current)
            return step, draw, send(draw.batch, self.job.mesh)

        fetched = map(fetch, range(self.step + 1, self.job.steps + 1))
        if source.is_live:
            return fetched
        ahead = itertools.pairwise(itertools.chain(fetched, [None]))
        return (current for current, _ in ahead if current)

    def _finish_steps(self, leaving: int = 0) -> None:
        while len(self.in_flight) > leaving:
            self._finish(self.in_flight.popleft())

    def _finish(self, done: _InFlight) -> None:
        outcome, ended = done.outcome.result()
        counts, signals = np.asarray(done.news).T.tolist()
        self.signal = self.signal or max(signals)
        self.saver.poll()

        line = self.reporter.line(done.step, outcome, done.draw, sum(counts), ended)
        try:
            if self.job.validates_at(done.step) and not self.has_failed:
                line |= self._validate()
        finally:
            self.reporter.write(line, done.draw.samples)
        if outcome.failures:
            self._on_non_finite(done, int(outcome.failures))
        if on_step := self.callbacks.on_step:
            self._call_first(lambda: on_step(done.step, known(line)))

    def _validate(self) -> dict[str, float]:
        with self.reporter.paused():
            metrics, samples = self._call(lambda: self.job.batches.validate(self.current))
        self.reporter.write_samples(self.step, "valid", samples)
        if not math.isfinite(metrics.get("loss", 0)):
            logger.warning("The validation loss is not finite.")
        return {f"valid_{name}": value for name, value in metrics.items()}

    def _observe(self) -> None:
        if on_validation := self.callbacks.on_validation:
            with self.reporter.paused():
                snapshot = self.current.snapshot(self.step)
                self._call_first(lambda: on_validation(snapshot))

    def _save(self) -> None:
        with self.reporter.paused():
            self.saver.save(self.step, self.state, self.reporter.tokens)
        self.saved_step = self.step

    def _call[Result](self, action: Callable[[], Result]) -> Result:
        """Run what may hold a user's code. If it fails in one process, it fails in all."""
        try:
            return cluster.together(action)
        except Exception:
            self.has_failed = True
            raise

    def _call_first(self, callback: Callable[[], object]) -> None:
        if not self.has_failed:
            self._call(lambda: cluster.is_first() and callback())

    def _rescue(self) -> None:
        """Keep the steps that were taken before a user's code raised."""
        self._finish_steps()
        can_save = self.step % self.job.batches.period == 0 and not self.state.health.failures
        if can_save and self.step > self.saved_step:
            self._save()
        cluster.together(self.saver.wait)
        logger.warning("Stopped by an error after step %d. %s", self.step, last_good(self.folder))

    def _on_non_finite(self, done: _InFlight, failures: int) -> None:
        step = done.step
        logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
        # A run that ends in a streak of them has not ended well, however short the streak.
        patience = PATIENCE if step < self.job.steps else min(2, step)
        if failures < patience:
            return
        self.saver.wait()
        variables = self.state.weights, self.job.frozen
        culprit = first_non_finite(self.compiled.step, *variables, done.batch)
        remedy = "train.dtype=bfloat16" if self.job.step.scales_loss else "a lower optimizer.lr"
        raise UserError(
            f"Stopped at step {step}, after {failures} non-finite step(s) in a row. The first "
            f"value to go non-finite is {culprit}. Try {remedy}.\n{last_good(self.folder)}"
        )
