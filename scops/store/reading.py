"""Reading a run's weights. Nothing here writes: the run may be training, or still being copied."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from scops.errors import UserError
from scops.store.checkpoints import Checkpoint, CheckpointStore
from scops.store.record import CHECKPOINTS, RunRecord, run_tokenizer
from scops.text import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedRun:
    """A run at one of its checkpoints."""

    folder: Path
    record: RunRecord
    checkpoint: Checkpoint
    fingerprint: str
    weights: dict[str, Any] = field(repr=False)  # on the host, by collection

    @classmethod
    def open(cls, folder: Path) -> Self:
        record = RunRecord.read(folder)
        for checkpoint in reversed(CheckpointStore(folder / CHECKPOINTS).all()):
            damage = checkpoint.damage(weights_only=True)
            if damage is None:
                return cls(
                    folder, record, checkpoint, checkpoint.fingerprint, checkpoint.host_weights()
                )
            logger.warning("%s is damaged (%s), and is passed over.", checkpoint.path, damage)
        raise UserError(
            f"the run {folder} has no sound checkpoint; run its training command to make one"
        )

    def tokenizer(self) -> Tokenizer:
        return run_tokenizer(self.folder)

    def base_locations(self) -> list[str]:
        return self.record.base.locations(self.folder) if self.record.base else []
