"""A run folder from its trainer's side: claiming it, checking that it is the same run, and the metrics log."""

import contextlib
import dataclasses
import fcntl
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scops.atomic import PARTIAL, atomically, flush, remove_drafts
from scops.config import Config, dump_config, load_config
from scops.errors import UserError
from scops.formats.fingerprint import fingerprints_match
from scops.store import record as run
from scops.store.checkpoints import CheckpointStore
from scops.store.checksums import checksums
from scops.text import Tokenizer
from scops.training.job import Job

LOCK = ".scops-lock"
_CLUTTER = {LOCK, ".DS_Store", "lost+found"}
_FIRST_FILES = {run.TOKENIZER}  # what a start leaves if it is killed before the record


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path / run.CHECKPOINTS)

    @property
    def has_progress(self) -> bool:
        """Whether it ever saved. Until then its settings may change freely, since it starts again from step 0."""
        return run.is_run(self.path) and any(
            PARTIAL not in path.name for path in self.checkpoints.path.glob("[0-9]*")
        )

    def saved_tokenizer(self) -> Tokenizer | None:
        return run.run_tokenizer(self.path) if self.has_progress else None

    def require_free_or_run(self) -> None:
        if not self.path.exists() or run.is_run(self.path):
            return
        if self.path.is_dir():
            names = {path.name for path in self.path.iterdir()}
            names = {name for name in names if not (LOCK in names and name.endswith(PARTIAL))}
            if names <= _CLUTTER | (_FIRST_FILES if LOCK in names else set()):
                return
        raise UserError(
            f"{self.path} exists and is not a run, so it is left alone; choose another folder with out="
        )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out. The system drops the lock when its process ends, however it ends."""
        self.require_free_or_run()
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"another process is training in {self.path}; stop it, or choose another out="
                ) from None
            try:
                yield
            finally:
                if is_new and {path.name for path in self.path.iterdir()} == {
                    LOCK
                }:  # It was refused before it began.
                    shutil.rmtree(self.path)
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked worker may still hold the file open.

    def require_shared(self) -> None:
        """Called once the first process has claimed it."""
        if not (self.path / LOCK).exists():
            raise UserError(f"{self.path} must be on a file system that all the processes share")

    def require_same_run(self, job: Job) -> None:
        if not self.has_progress:
            return
        saved = _identity(run.RunRecord.read(self.path), run.run_tokenizer(self.path))
        asked = _identity(job.record, job.tokenizer)
        key = "model.source's fingerprint"
        if key in saved and fingerprints_match(asked.get(key, ""), saved[key]):
            saved[key] = asked[key]
        if changed := [name for name in saved | asked if saved.get(name) != asked.get(name)]:
            lines = "".join(
                f"\n  {name}: was {saved.get(name)}, is now {asked.get(name)}" for name in changed
            )
            raise UserError(
                f"{self.path} holds another run, which cannot resume with these changes:{lines}\n"
                f"Choose another folder with out=. To start from this run's weights, add "
                f"model=null model.source={self.path}."
            )

    def begin(self, job: Job, step: int) -> None:
        """Write the settings, and forget what was logged after `step`, since those steps will run again."""
        tokenizer = self.path / run.TOKENIZER
        if self.has_progress:
            sums = run.RunRecord.read(self.path).tokenizer_checksums
        else:
            shutil.rmtree(tokenizer, ignore_errors=True)
            remove_drafts(tokenizer)
            with atomically(tokenizer) as draft:
                job.tokenizer.save(draft)
            sums = checksums(tokenizer)
        self._replace(
            run.RECORD, dataclasses.replace(job.record, tokenizer_checksums=sums).to_json()
        )
        self._replace(run.CONFIG, dump_config(self._settings_in_force(job, step)))
        kept = (line for line in run.read_metrics(self.path) if line["step"] <= step)
        self._replace(run.METRICS, "".join(f"{json.dumps(line)}\n" for line in kept))
        self.checkpoints.path.mkdir(exist_ok=True)
        flush(self.path)

    def _settings_in_force(self, job: Job, step: int) -> Config:
        """With no step left, new settings for training touch no weight, so those that did stay on record."""
        if step < job.steps or not (self.path / run.CONFIG).exists():
            return job.config
        saved = load_config(self.path / run.CONFIG)
        return dataclasses.replace(
            job.config, train=saved.train, optimizer=saved.optimizer, mesh=saved.mesh
        )

    def _replace(self, name: str, text: str) -> None:
        remove_drafts(self.path / name)
        with atomically(self.path / name) as draft:
            draft.write_text(text, encoding="utf-8")


def _identity(record: run.RunRecord, tokenizer: Tokenizer) -> dict[str, Any]:
    """What may not change, by the names that the config uses."""
    identity = {f"model.{name}": value for name, value in vars(record.model).items()}
    if base := record.base:
        identity |= {
            "model.source's fingerprint": base.fingerprint,
            "model.quantize": base.quantize,
        }
    if lora := record.lora:
        identity |= {
            "lora.rank": lora.rank,
            "lora.alpha": lora.alpha,
            "lora.targets": sorted(set(lora.targets)),
        }
    return identity | {
        "the tokenizer's fingerprint": tokenizer.fingerprint,
        "the training data's fingerprint": record.data_fingerprint,
        "seed": record.seed,
        "train.batch_size": record.batch_size,
        "data.seq_len": record.seq_len,
        "optimizer.name": record.optimizer,
        "the loss": record.loss,
    }
