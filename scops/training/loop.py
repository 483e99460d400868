"""The training loop. The host stays one step ahead of the device, which waits only to validate or to save."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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
from scops.training.optimizer import Optimizer
from scops.training.placement import everywhere, own_rows, send, tell
from scops.training.preview import summary
from scops.training.progress import Line, Speedometer, peak_memory, showing_progress
from scops.training.saving import Saver, last_good, require_disk_space, restore
from scops.training.signals import deferring_signals
from scops.training.step import Loss, Metrics, TrainState, Variables, cross_entropy

logger = logging.getLogger(__name__)

PATIENCE = 10  # non-finite steps in a row that end a run
SHARED_SETTINGS = (
    "out",
    "train",
    "optimizer",
    "checkpoint",
    "mesh",
)  # A run's record stands for the other sections.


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

    On SIGTERM or Ctrl-C it saves, then raises `SystemExit` with the status that the signal would have given.
    """
    cluster.join()
    folder = RunFolder(Path(config.out).expanduser())
    with contextlib.ExitStack() as held:
        cluster.on_first(lambda: held.enter_context(folder.claimed()))
        cluster.together(folder.require_shared)
        cluster.require_agreement({name: getattr(config, name) for name in SHARED_SETTINGS})
        with explaining_exhaustion():
            job = cluster.together(
                lambda: prepare(config, folder.saved_tokenizer(), optimizer, loss)
            )
        cluster.require_agreement(
            {"the model or the data": job.record, "the tokenizer": job.tokenizer.fingerprint}
        )
        start = cluster.on_first(lambda: _find_start(job, folder))
        if start == job.steps:
            cluster.on_first(lambda: folder.begin(job, start))
            logger.info(
                "%s has finished its %d steps. To go on, raise train.steps.", folder.path, start
            )
            return folder.path

        with explaining_exhaustion(job):
            compiled = compile_step(job)
        cluster.together(lambda: require_room(job, compiled.need))
        cluster.require_agreement({"the train.remat that fits": compiled.step.model.remat})
        logger.info("%s", summary(job, compiled))
        if config.train.sample_prompts and not (job.valid and config.train.valid_batches):
            logger.warning("This run never validates, so train.sample_prompts gives no samples.")
        if folder.has_progress:
            logger.info(
                "%s",
                f"Resuming from step {start}."
                if start
                else "No checkpoint is sound: starting again.",
            )
        cluster.on_first(lambda: folder.begin(job, start))
        with explaining_exhaustion(job, compiled.need):
            checkpoint = folder.checkpoints.at(start) if start else None
            state = restore(job, checkpoint) if checkpoint else job.initial_state()
            tokens = checkpoint.progress["tokens"] if checkpoint else 0
            _Loop(job, compiled, folder, state, tokens, on_validation).run(start)
    logger.info("Saved %s.", folder.path)
    return folder.path


def _find_start(job: Job, folder: RunFolder) -> int:
    """The step of the newest sound checkpoint, or 0, if the run can go on from there."""
    folder.require_same_run(job)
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


class _InFlight(NamedTuple):
    """A step that the device has been given."""

    step: int
    batch: Batch
    outcome: Future[tuple[Metrics, float]]
    news: (
        Any  # from each process: the tokens in its rows, and the signal that it has received, or 0
    )


def _await(metrics: Metrics) -> tuple[Metrics, float]:
    """A step's metrics on the host, and when it ended. The main thread may be inside the next launch by then."""
    return jax.device_get(metrics), time.perf_counter()


class _Loop:
    def __init__(
        self,
        job: Job,
        compiled: CompiledStep,
        folder: RunFolder,
        state: TrainState,
        tokens: int,
        on_validation: Observer | None,
    ) -> None:
        self.job, self.compiled, self.folder, self.on_validation = (
            job,
            compiled,
            folder,
            on_validation,
        )
        self.state, self.tokens = jax.block_until_ready(state), tokens
        self.saver = Saver(folder, job.config.checkpoint.keep)
        plain = dataclasses.replace(
            job.step, loss=cross_entropy
        )  # So that runs with different losses compare.
        self.total_loss = jax.jit(plain.total_loss, compiler_options=compiler_options(job))
        self.speed, self.signal = Speedometer(), 0

    def run(self, start: int) -> None:
        job, last = self.job, None
        with (
            deferring_signals() as signals,
            contextlib.closing(self.saver),
            ThreadPoolExecutor(1) as watcher,
            showing_progress(job, start) as show,
        ):
            for step, batch, on_device in self._batches(start):
                self.state, metrics = self.compiled.run(self.state, job.frozen, on_device)
                news = tell([batch.count_tokens(), max(signals, default=0)], job.mesh)
                before, last = (
                    last,
                    _InFlight(step, on_device, watcher.submit(_await, metrics), news),
                )
                if (
                    before
                ):  # Only now wait for the step before: the device has this one to go on with.
                    self._report(before, show)

                if (
                    signals and jax.process_count() == 1
                ):  # Several must stop at one step, so they go by the news.
                    self.signal = signals[0]
                stopping = bool(self.signal)
                saving = stopping or self._is_due(step, job.config.checkpoint.every)
                if saving or self._validates(step):
                    self._report(last, show)
                    last = None
                # Weights that give non-finite values must not push the last good checkpoint out.
                if saving and (stopping or step == job.steps or not metrics.failures):
                    with self.speed.paused():
                        self.saver.save(step, self.state, self.tokens)
                if stopping:
                    break
                if self.on_validation and self._validates(
                    step
                ):  # After the save: it may well raise.
                    with self.speed.paused():
                        self._observe(step, self.on_validation)
            cluster.together(self.saver.wait)
        if step < job.steps:
            logger.warning("Stopped at step %d, and saved. The same command resumes.", step)
            raise SystemExit(128 + self.signal)

    def _batches(self, start: int) -> Iterator[tuple[int, Batch, Batch]]:
        """Each is already on its way to the device while the one before it is used."""
        job = self.job
        made = (
            (step, batch := job.batch(step), send(batch, job.mesh))
            for step in range(start + 1, job.steps + 2)
        )
        return (current for current, _ in itertools.pairwise(made))

    def _observe(self, step: int, observer: Observer) -> None:
        """The observer runs in the first process, on a whole model on one device."""
        job, variables = self.job, self.state.weights | self.job.frozen
        if job.mesh:
            variables = jax.tree.map(
                lambda leaf: everywhere(leaf, job.mesh).addressable_data(0), variables
            )
        if cluster.is_first():
            observer(Snapshot(step, job.step.model, variables, job.tokenizer, job.train.chat))

    def _report(self, done: _InFlight, show: Callable[[int, Line | None], None]) -> None:
        step, batch, (metrics, ended) = done.step, done.batch, done.outcome.result()
        counts, signals = np.asarray(done.news).T.tolist()
        tokens, self.signal = sum(counts), self.signal or max(signals)
        self.tokens += tokens
        self.speed.count(tokens)
        self.saver.poll()

        line = None
        if (
            step == 1
            or metrics.skipped
            or self._is_due(step, self.job.config.train.log_every)
            or self._validates(step)
        ):
            line = {
                "step": step,
                "loss": float(metrics.loss),
                "grad_norm": float(metrics.grad_norm),
            }
            line |= {
                "lr": float(metrics.lr),
                "tokens": self.tokens,
                "tokens_per_second": self.speed.read(ended),
            }
            line |= {"peak_memory_bytes": peak_memory()} | (
                {"skipped": True} if metrics.skipped else {}
            )
            if self.job.step.scales_loss:
                line["loss_scale"] = float(metrics.loss_scale)
            if self._validates(step):
                with self.speed.paused():
                    line["valid_loss"] = self._valid_loss()
            try:
                if cluster.is_first():
                    self.folder.log(line)
            except OSError as error:
                self.saver.wait()
                raise UserError(
                    f"Logging step {step} failed: {error}\n{last_good(self.folder)}"
                ) from None
        show(step, line)
        if metrics.failures:
            self._on_non_finite(step, batch, int(metrics.failures))

    def _on_non_finite(self, step: int, batch: Batch, failures: int) -> None:
        logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
        if failures < (
            PATIENCE if step < self.job.steps else min(2, step)
        ):  # Nor may a run end well in a streak.
            return
        self.saver.wait()
        culprit = first_non_finite(self.compiled.step, self.state.weights, self.job.frozen, batch)
        remedy = "train.dtype=bfloat16" if self.job.step.scales_loss else "a lower optimizer.lr"
        raise UserError(
            f"Stopped at step {step}, after {failures} non-finite step(s) in a row. The first value to go non-finite "
            f"is {culprit}. Try {remedy}.\n{last_good(self.folder)}"
        )

    def _valid_loss(self) -> float:
        """The mean over the targets of the same first rows each time, however the step's batch is split."""
        job, total, targets = self.job, jnp.float32(0), 0
        assert job.valid is not None
        settings = job.config.train
        size = settings.batch_size // settings.accumulation
        for part in itertools.islice(
            job.valid.batches(size), settings.valid_batches * settings.accumulation
        ):
            rows = jax.tree.map(itemgetter(own_rows(size, job.mesh)), part)
            total += self.total_loss(self.state.weights, job.frozen, send(rows, job.mesh))
            targets += int(part.mask.sum())
        if not jnp.isfinite(total):
            logger.warning("The validation loss is not finite.")
        return float(total) / targets

    def _validates(self, step: int) -> bool:
        settings = self.job.config.train
        return (
            self.job.valid is not None
            and settings.valid_batches > 0
            and self._is_due(step, settings.valid_every)
        )

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.job.steps
