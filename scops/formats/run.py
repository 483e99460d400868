"""A saved run as a model."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from model import LoraConfig
from scops.errors import UserError
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import place
from scops.store.reading import SavedRun
from scops.store.record import CONFIG


def trained_model(run: SavedRun, dtype: DTypeLike | None, mesh: Mesh | None) -> LoadedModel:
    """A run that trained every weight."""
    params = place(run.weights["params"], dtype, mesh)
    return LoadedModel(run.record.model, params, run.tokenizer(), run.source, run.fingerprint)


def adapted_model(run: SavedRun, candidates: Iterable[LoadedModel]) -> LoadedModel:
    """A LoRA run's adapter over the first of the candidates that is its base."""
    assert run.record.base is not None
    for base in candidates:
        if base.fingerprint == run.record.base.fingerprint:
            return dataclasses.replace(
                base,
                config=run.record.model,
                tokenizer=run.tokenizer(),
                source=run.source,
                fingerprint=run.fingerprint,
                lora=run.record.lora,
                lora_params=jax.device_put(run.weights["lora"]),
            )
    fate = "has changed" if run.base_locations() else "is gone"
    raise UserError(
        f"{run.folder} is an adapter for {run.record.base.source}, which {fate}. To say where the "
        f"original is now, run: scops train {run.folder / CONFIG} out={run.folder} "
        "model.source=PATH"
    )


def run_adapter(path: Path) -> tuple[LoraConfig, dict[str, Any]]:
    """A LoRA run's adapter alone, for use over another copy of its base."""
    run = SavedRun.open(path)
    if run.record.lora is None:
        raise UserError(f"{path} trained every weight, so it has no adapter; pass it as the model")
    return run.record.lora, jax.device_put(run.weights["lora"])


def load_run(
    folder: Path,
    load_model: Callable[..., LoadedModel],
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> LoadedModel:
    run = SavedRun.open(folder)
    if not (run.record.lora and run.record.base):
        return trained_model(run, dtype, mesh)
    options = {"dtype": dtype, "quantize": run.record.base.quantize, "mesh": mesh}
    return adapted_model(run, (load_model(place, **options) for place in run.base_locations()))
