"""A run's folder as its trainer writes it."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scops.atomic import PARTIAL, atomically, draft_of, flush, publish, remove_drafts
from scops.config import Config, dump_config, load_config
from scops.errors import UserError
from scops.store import record as run
from scops.store.checkpoints import Checkpoint, CheckpointStore
from scops.store.checksums import checksums
from scops.text import Tokenizer
from scops.training.job import Job

LOCK = ".scops-lock"
_CLUTTER = {LOCK, ".DS_Store", "lost+found"}
_FIRST_FILES = {run.TOKENIZER, run.BASE}  # A start writes them before the record.
# The sections that may change when a run resumes, and that shape its weights.
TRAINING_SECTIONS = ("objective", "train", "optimizer", "mesh")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path / run.CHECKPOINTS)

    @property
    def has_progress(self) -> bool:
        """Whether it ever saved. Until then it starts from step 0, so any setting may change."""
        saves = self.checkpoints.path.glob("[0-9]*")
        return run.is_run(self.path) and any(PARTIAL not in path.name for path in saves)

    def saved_config(self) -> Config | None:
        path = self.path / run.CONFIG
        return load_config(path) if path.exists() else None

    def require_usable(self) -> None:
        """It is new, empty or a run, and checkpoints can be saved in it."""
        self.checkpoints.require_plain_path()
        if not self.path.exists() or run.is_run(self.path):
            return
        if self.path.is_dir():
            names = {path.name for path in self.path.iterdir()}
            if LOCK in names:  # A start may have been killed.
                names = {name for name in names - _FIRST_FILES if not name.endswith(PARTIAL)}
            if names <= _CLUTTER:
                return
        raise UserError(
            f"{self.path} exists and is not a run, so it is left alone; choose another out="
        )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out. The system drops the lock however its process ends."""
        self.require_usable()
        is_new = not self.path.exists()
        with self._explaining_failure():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK).open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"another process is training in {self.path}; stop it, or choose another out="
                ) from None
            try:
                yield
            finally:
                names = {path.name for path in self.path.iterdir()}
                if is_new and names <= {LOCK, *_FIRST_FILES}:  # It was refused before it began.
                    shutil.rmtree(self.path)
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked worker may still hold the file open.

    def require_shared(self) -> None:
        """Called once the first process has claimed it."""
        if not (self.path / LOCK).exists():
            raise UserError(f"{self.path} must be on a file system that all the processes share")

    def keep_base(self, base: run.Base | None) -> None:
        """If the base is another run's checkpoint, link to its files: that run will prune it."""
        kept = self.path / run.BASE
        checkpoint = base.checkpoint(self.path) if base else None
        if not (base and checkpoint) or run.find_checkpoint(kept, base.fingerprint):
            return
        with self._explaining_failure(), atomically(kept) as draft:
            _link_model(checkpoint, draft)
            # An earlier start that never saved may have left links to another base.
            if run.is_run(kept) and not (kept / run.CONFIG).exists():
                shutil.rmtree(kept)

    def keep_apart(self, checkpoint: Checkpoint, name: str) -> Path:
        """Make a MODEL of one of its checkpoints, with the metrics, in a new folder inside it."""
        paths = (self.path / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        kept = next(path for path in paths if not path.exists())
        with self._explaining_failure(), atomically(kept) as draft:
            _link_model(checkpoint, draft)
            shutil.copy(self.path / run.METRICS, draft)
            record = json.loads((draft / run.RECORD).read_bytes())
            if (base := record["base"]) and base["relative"]:
                base["relative"] = str(Path("..", base["relative"]))
            (draft / run.RECORD).write_text(json.dumps(record, indent=2) + "\n")
        return kept

    def begin(self, job: Job, step: int) -> None:
        """Write the settings, and forget what was logged after `step`, which will run again."""
        with self._explaining_failure():
            config = job.config
            if step < job.steps:
                sums = self._save_tokenizer(job.tokenizer)
                record = dataclasses.replace(job.record, tokenizer_checksums=sums)
                self._write(run.RECORD, record.to_json())
            else:
                config = self._keep_finished(job)
            self._write(run.CONFIG, dump_config(config))
            self._cut_back(run.METRICS, step)
            if (self.path / run.SAMPLES).exists():
                self._cut_back(run.SAMPLES, step)
            self.checkpoints.path.mkdir(exist_ok=True)
            flush(self.path)

    def _cut_back(self, log: str, step: int) -> None:
        """A start from step 0 validates that step again, too."""
        lines = run.read_metrics(self.path, log) if step else ()
        kept = (json.dumps(line) for line in lines if line["step"] <= step)
        self._write(log, "".join(f"{line}\n" for line in kept))

    def _keep_finished(self, job: Job) -> Config:
        """With no step left, only places change. What made the weights stays on record."""
        saved_base = run.RunRecord.read(self.path).base
        if saved_base and job.record.base:
            moved = dataclasses.replace(job.record.base, fingerprint=saved_base.fingerprint)
            self._amend_record(base=dataclasses.asdict(moved))
        saved = self.saved_config() or job.config
        sections = {name: getattr(saved, name) for name in TRAINING_SECTIONS}
        return dataclasses.replace(job.config, **sections)

    def _save_tokenizer(self, tokenizer: Tokenizer) -> dict[str, str]:
        """Returns its checksums."""
        folder = self.path / run.TOKENIZER
        if not self.has_progress:
            shutil.rmtree(folder, ignore_errors=True)
        elif (saved := run.RunRecord.read(self.path)).format == run.FORMAT_VERSION:
            return saved.tokenizer_checksums
        else:  # Its files are replaced by today's reading, and the run must open at any moment.
            self._amend_record(tokenizer_checksums={})
        remove_drafts(folder)
        with draft_of(folder) as draft:
            tokenizer.save(draft)
            sums = checksums(draft)
            for name in sums:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                publish(draft / name, folder / name)
        return sums

    def _amend_record(self, **fields: Any) -> None:
        """Change fields that all formats share, and leave the record in its own."""
        stored = json.loads((self.path / run.RECORD).read_bytes())
        self._write(run.RECORD, json.dumps(stored | fields, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        with atomically(self.path / name) as draft:
            draft.write_text(text, encoding="utf-8")

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write the run {self.path}: {error!s:.300}") from None


def _link_model(checkpoint: Checkpoint, target: Path) -> None:
    """All of its run that it takes to load this checkpoint."""
    origin = checkpoint.path.parents[1]
    for part in checkpoint.path, origin / run.TOKENIZER, origin / run.BASE:
        if part.exists():
            _link_weights(part, target / part.relative_to(origin))
    shutil.copy(origin / run.RECORD, target)


def _link_weights(source: Path, target: Path) -> None:
    """Copy a folder, less any optimizer's state. On one file system the copy takes no room."""

    def link(file: str, copy: str) -> None:
        try:
            os.link(file, copy)
        except OSError:  # Another file system, or one with no hard links.
            shutil.copyfile(file, copy)

    shutil.copytree(source, target, ignore=shutil.ignore_patterns("optimizer"), copy_function=link)
