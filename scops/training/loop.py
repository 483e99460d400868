"""The training loop. The host stays one step ahead of the device, which waits only to validate or
to save.
"""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from model import Transformer
from scops.config import Config
from scops.data import Batch
from scops.errors import UserError
from scops.text import Tokenizer
from scops.training import cluster
from scops.training.diagnosis import first_non_finite
from scops.training.folder import RunFolder
from scops.training.job import Job, prepare
from scops.training.memory import (
    CompiledStep,
    compile_step,
    compiler_options,
    explaining_exhaustion,
    require_room,
)
from scops.training.metrics import Line, MetricsLog
from scops.training.objective import Loss, Variables
from scops.training.optimizer import Optimizer
from scops.training.placement import all_gather, everywhere, own_rows, send
from scops.training.preview import summary
from scops.training.progress import Speedometer, peak_memory, showing_progress
from scops.training.resuming import require_same_run, warn_finished
from scops.training.saving import Saver, last_good, require_disk_space, restore
from scops.training.signals import deferring_signals
from scops.training.step import Outcome, TrainState

logger = logging.getLogger(__name__)

PATIENCE = 10  # non-finite steps in a row that end a run
# What all processes must agree on, beside the run's record, which stands for the other sections.
SHARED_SETTINGS = ("out", "train", "optimizer", "checkpoint", "mesh")


class Snapshot(NamedTuple):
    """The model at a validation. The next step overwrites its variables."""

    step: int
    model: Transformer
    variables: Variables
    tokenizer: Tokenizer
    is_chat: bool


Observer = Callable[[Snapshot], object]


def train(
    config: Config,
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    on_validation: Observer | None = None,
) -> Path:
    """Train to the config's last step, resuming if its folder holds this run. Returns the folder.

    On a signal to stop it saves, then raises `SystemExit` with the status that the signal gives.
    """
    cluster.join()
    folder = RunFolder(Path(config.out).expanduser())
    with contextlib.ExitStack() as held:
        cluster.on_first(lambda: held.enter_context(folder.claimed()))
        cluster.together(folder.require_shared)
        cluster.require_agreement({name: getattr(config, name) for name in SHARED_SETTINGS})
        with explaining_exhaustion():
            job = cluster.together(
                lambda: prepare(config, optimizer, loss, resumes=folder.has_progress)
            )
        cluster.require_agreement(
            {"the model or the data": job.record, "the tokenizer": job.tokenizer.fingerprint}
        )
        start = cluster.on_first(lambda: _find_start(job, folder))
        if start == job.steps:
            cluster.on_first(lambda: warn_finished(job, folder))
            cluster.on_first(lambda: folder.begin(job, start))
            return folder.path

        compiled = _compile(job)
        if start:
            logger.info("Resuming from step %d.", start)
        elif folder.has_progress:
            logger.info("No checkpoint is sound: starting again.")
        cluster.on_first(lambda: folder.begin(job, start))
        with explaining_exhaustion(job, compiled.need):
            _Loop(job, compiled, folder, start, on_validation).run(start)
    logger.info("Saved %s.", folder.path)
    return folder.path


def _find_start(job: Job, folder: RunFolder) -> int:
    """The step of the newest sound checkpoint, or 0, if the run can go on from there."""
    require_same_run(job, folder)
    folder.keep_base(job.record.base)
    checkpoint = folder.checkpoints.recover()
    start = checkpoint.step if checkpoint else 0
    if start > job.steps:
        raise UserError(
            f"{folder.path} is at step {start}, past the {job.steps} asked for; choose another out="
        )
    folder.checkpoints.prune(job.config.checkpoint.keep)
    if start < job.steps:
        require_disk_space(job, folder, start)
    return start


def _compile(job: Job) -> CompiledStep:
    with explaining_exhaustion(job):
        compiled = compile_step(job)
    cluster.together(lambda: require_room(job, compiled.need))
    cluster.require_agreement({"the train.remat that fits": compiled.step.model.remat})
    logger.info("%s", summary(job, compiled))
    if job.config.train.sample_prompts and not job.validates:
        logger.warning("This run never validates, so train.sample_prompts gives no samples.")
    return compiled


class _InFlight(NamedTuple):
    """A step that the device has been given."""

    step: int
    batch: Batch
    outcome: Future[tuple[Outcome, float]]
    news: Any  # from each process: the tokens in its rows, and the signal it has received, or 0


def _await(outcome: Outcome) -> tuple[Outcome, float]:
    """A step's outcome and its time of ending, which the main thread may be too busy to note."""
    return jax.device_get(outcome), time.perf_counter()


class _Loop:
    def __init__(
        self,
        job: Job,
        compiled: CompiledStep,
        folder: RunFolder,
        start: int,
        on_validation: Observer | None,
    ) -> None:
        self.job = job
        self.compiled = compiled
        self.folder = folder
        self.on_validation = on_validation
        checkpoint = folder.checkpoints.at(start)
        state = restore(job, checkpoint) if start else job.initial_state()
        self.state: TrainState = jax.block_until_ready(state)
        self.tokens = checkpoint.progress["tokens"] if start else 0
        self.saver = Saver(folder, job.config.checkpoint.keep)
        self.log = MetricsLog(folder.path, start)
        self.valid_objective = job.step.objective.validation or job.step.objective
        validation = dataclasses.replace(job.step, objective=self.valid_objective)
        self.evaluate = jax.jit(validation.evaluate, compiler_options=compiler_options(job))
        self.speed = Speedometer()
        self.signal = 0

    def run(self, start: int) -> None:
        job = self.job
        pending = None
        with (
            deferring_signals() as signals,
            contextlib.closing(self.saver),
            contextlib.closing(self.log),
            ThreadPoolExecutor(1) as watcher,
            showing_progress(job, start) as show,
        ):
            for step, batch, on_device in self._batches(start):
                self.state, outcome = self.compiled.run(self.state, job.frozen, on_device)
                news = all_gather([batch.count_tokens(), max(signals, default=0)], job.mesh)
                launched = _InFlight(step, on_device, watcher.submit(_await, outcome), news)
                if pending:  # Waited for only now, when the device has this step to go on with.
                    self._report(pending, show)
                pending = launched

                # Several processes must stop at the same step, so they go by the news.
                if signals and jax.process_count() == 1:
                    self.signal = signals[0]
                stopping = bool(self.signal)
                saving = stopping or self._is_due(step, job.config.checkpoint.every)
                if saving or self._validates(step):
                    self._report(pending, show)
                    pending = None
                # Weights that give non-finite values must not push the last good checkpoint out.
                if saving and (stopping or step == job.steps or not outcome.failures):
                    with self.speed.paused():
                        self.saver.save(step, self.state, self.tokens)
                if stopping:
                    break
                if self.on_validation and self._validates(step):  # After the save: it may raise.
                    with self.speed.paused():
                        self._observe(step, self.on_validation)
            cluster.together(self.saver.wait)
        if step < job.steps:
            logger.warning("Stopped at step %d, and saved. The same command resumes.", step)
            raise SystemExit(128 + self.signal)

    def _batches(self, start: int) -> Iterator[tuple[int, Batch, Batch]]:
        """Each is already on its way to the device while the one before it is used."""

        def fetch(step: int) -> tuple[int, Batch, Batch]:
            batch = self.job.batch(step)
            return step, batch, send(batch, self.job.mesh)

        fetched = map(fetch, range(start + 1, self.job.steps + 2))
        return (current for current, _ in itertools.pairwise(fetched))

    def _observe(self, step: int, observer: Observer) -> None:
        """The observer runs in the first process, on a whole model on one device."""
        job = self.job
        variables = self.state.weights | job.frozen
        if job.mesh:
            variables = jax.tree.map(
                lambda leaf: everywhere(leaf, job.mesh).addressable_data(0), variables
            )
        if cluster.is_first():
            observer(Snapshot(step, job.step.model, variables, job.tokenizer, job.train.chat))

    def _report(self, done: _InFlight, show: Callable[[int, Line | None], None]) -> None:
        step = done.step
        outcome, ended = done.outcome.result()
        counts, signals = np.asarray(done.news).T.tolist()
        self.signal = self.signal or max(signals)
        self.tokens += sum(counts)
        self.speed.count(sum(counts))
        self.saver.poll()

        line = None
        is_logged = step == 1 or self._is_due(step, self.job.config.train.log_every)
        if is_logged or outcome.skipped or self._validates(step):
            line = self._line(step, outcome, ended)
            try:
                self.log.write(line)
            except OSError as error:
                self.saver.wait()
                raise UserError(
                    f"Logging step {step} failed: {error}\n{last_good(self.folder)}"
                ) from None
        show(step, line)
        if outcome.failures:
            self._on_non_finite(step, done.batch, int(outcome.failures))

    def _line(self, step: int, outcome: Outcome, ended: float) -> Line:
        line = {
            "step": step,
            **{name: float(value) for name, value in outcome.metrics.items()},
            "grad_norm": float(outcome.grad_norm),
            "lr": float(outcome.lr),
            "tokens": self.tokens,
            "tokens_per_second": self.speed.read(ended),
            "peak_memory_bytes": peak_memory(),
        }
        if outcome.skipped:
            line["skipped"] = True
        if self.job.step.scales_loss:
            line["loss_scale"] = float(outcome.loss_scale)
        if self._validates(step):
            with self.speed.paused():
                line |= self._validate()
        return line

    def _on_non_finite(self, step: int, batch: Batch, failures: int) -> None:
        logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
        # A run that ends in a streak of them has not ended well, however short the streak.
        patience = PATIENCE if step < self.job.steps else min(2, step)
        if failures < patience:
            return
        self.saver.wait()
        culprit = first_non_finite(self.compiled.step, self.state.weights, self.job.frozen, batch)
        remedy = "train.dtype=bfloat16" if self.job.step.scales_loss else "a lower optimizer.lr"
        raise UserError(
            f"Stopped at step {step}, after {failures} non-finite step(s) in a row. The first "
            f"value to go non-finite is {culprit}. Try {remedy}.\n{last_good(self.folder)}"
        )

    def _validate(self) -> dict[str, float]:
        """The objective's means over the same first rows each time, a micro-batch at a time."""
        job = self.job
        assert job.valid is not None
        settings = job.config.train
        size = settings.batch_size // settings.accumulation
        count = settings.valid_batches * settings.accumulation
        sums: Counter[str] = Counter()
        divisor = 0
        for batch in itertools.islice(job.valid.batches(size), count):
            rows = jax.tree.map(itemgetter(own_rows(size, job.mesh)), batch)
            sums.update(self.evaluate(self.state.weights | job.frozen, send(rows, job.mesh)))
            divisor += int(self.valid_objective.divisor(batch))
        if not np.isfinite(sums["loss"]):
            logger.warning("The validation loss is not finite.")
        return {f"valid_{name}": float(total) / divisor for name, total in sums.items()}

    def _validates(self, step: int) -> bool:
        return self.job.validates and self._is_due(step, self.job.config.train.valid_every)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.job.steps
