"""A run folder as a model."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from model import LoraConfig
from scops.errors import UserError
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import place
from scops.store.checkpoints import Checkpoint, CheckpointStore
from scops.store.record import CHECKPOINTS, CONFIG, Base, RunRecord, run_tokenizer


def load_run(
    folder: Path,
    load_model: Callable[..., LoadedModel],
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> LoadedModel:
    """The newest sound checkpoint as a model; for a LoRA run, its adapter over its base."""
    record, checkpoint = RunRecord.read(folder), _newest(folder)
    tokenizer, source, stored = (
        run_tokenizer(folder),
        str(folder.resolve()),
        checkpoint.host_weights(),
    )
    if record.lora and record.base:
        base = _find_base(
            folder, record.base, functools.partial(load_model, dtype=dtype, mesh=mesh)
        )
        params, adapter = base.params, jax.device_put(stored["lora"])
        return LoadedModel(
            record.model, params, tokenizer, source, checkpoint.fingerprint, record.lora, adapter
        )
    return LoadedModel(
        record.model,
        place(stored["params"], dtype, mesh),
        tokenizer,
        source,
        checkpoint.fingerprint,
    )


def run_adapter(folder: Path) -> tuple[LoraConfig, dict[str, Any]]:
    """A LoRA run's adapter alone, for use over another copy of its base."""
    if (lora := RunRecord.read(folder).lora) is None:
        raise UserError(
            f"{folder} trained every weight, so it has no adapter; pass it as the model"
        )
    return lora, jax.device_put(_newest(folder).host_weights()["lora"])


def _newest(folder: Path) -> Checkpoint:
    if (checkpoint := CheckpointStore(folder / CHECKPOINTS).latest(weights_only=True)) is None:
        raise UserError(
            f"the run {folder} has no sound checkpoint; run its training command to make one"
        )
    return checkpoint


def _find_base(folder: Path, base: Base, load_model: Callable[..., LoadedModel]) -> LoadedModel:
    sources = [base.source]
    if base.relative is not None:
        places = dict.fromkeys(
            path.resolve() for path in (folder / base.relative, Path(base.source))
        )
        sources = [str(path) for path in places if path.exists() and path != folder.resolve()]
    for source in sources:
        loaded = load_model(source, quantize=base.quantize)
        if loaded.fingerprint == base.fingerprint:
            return loaded
    raise UserError(
        f"{folder} is an adapter for {base.source}, which {'has changed' if sources else 'is gone'}. To say where "
        f"the original is now, run: scops train {folder / CONFIG} out={folder} model.source=PATH"
    )
