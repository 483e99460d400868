"""What a run would do, without doing it."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from rich.console import Console

from pallas_ops.quantized import is_packed
from scops.config import Config
from scops.config.schema import FP8
from scops.training import cluster
from scops.training.batches import DatasetBatches
from scops.training.folder import RunFolder
from scops.training.job import Job, OwnObjective, prepare
from scops.training.memory import (
    CompiledStep,
    compile_step,
    explaining_exhaustion,
    in_units,
    require_room,
    room,
)
from scops.training.placement import device, device_bytes
from scops.training.resuming import require_same_run


def dry_run(
    config: Config,
    *,
    objective: OwnObjective | None = None,
    rewards: Sequence[Callable[..., Any]] = (),
) -> None:
    """Print an example, the data's counts and the step's memory. It never writes to the run."""
    cluster.join()
    console = Console(
        soft_wrap=True, markup=False, highlight=False, emoji=False, quiet=not cluster.is_first()
    )
    folder = RunFolder(Path(config.out).expanduser())
    folder.require_usable()
    with explaining_exhaustion():
        job = prepare(config, None, objective, rewards, resumes=folder.has_progress)
    console.print(*job.batches.describe(), sep="\n")
    with explaining_exhaustion(job):
        compiled = compile_step(job)
    console.print(summary(job, compiled))
    require_room(job, compiled.need)
    require_same_run(job, folder)


def summary(job: Job, compiled: CompiledStep) -> str:
    config = job.config
    state = job.state_shapes
    parameters = sum(leaf.size for leaf in jax.tree.leaves(state.weights))
    width = job.batches.train.width if isinstance(job.batches, DatasetBatches) else None
    epochs = job.steps * config.train.batch_size / job.batches.rows
    parts = {
        "trained weights": device_bytes(state.weights),
        "frozen weights": device_bytes(job.frozen),
        "optimizer": device_bytes(state.moments),
    }
    parts["gradients and activations"] = max(compiled.need - sum(parts.values()), 0)
    where = f"the {device().device_kind}"
    if job.mesh:
        where = f"each of {' x '.join(f'{n} {axis}' for axis, n in job.mesh.shape.items())} devices"
    shares = ", ".join(f"{name} {in_units(size)}" for name, size in parts.items() if size)
    model = compiled.step.model
    on_host = f", and {in_units(compiled.host_need)} on the host" if compiled.host_need else ""
    return (
        f"Training {parameters:,} parameters in {FP8 if model.fp8 else jnp.dtype(model.dtype)}: "
        f"{job.steps:,} step{'s' * (job.steps > 1)} of {config.train.batch_size} rows of "
        f"{width or config.data.seq_len} tokens, {epochs:,.2f} epochs.\n"
        f"{_active_share(job)}"
        f"Memory with remat {model.remat}: {in_units(compiled.need)} of "
        f"{in_units(room())} on {where} ({shares}){on_host}."
    )


def _active_share(job: Job) -> str:
    """A line for a mixture of experts, and nothing for a dense model."""
    shape = job.record.model
    if not (experts := shape.experts):
        return ""
    params = (job.state_shapes.weights | job.frozen)["params"]
    total = sum(math.prod(weight.shape) for weight in jax.tree.leaves(params, is_packed))
    idle = shape.layers * (experts.count - experts.active) * 3 * shape.width * shape.ffn_width
    return (
        f"Of the model's {total:,} parameters, {total - idle:,} are active for a token: "
        f"{experts.active} of a layer's {experts.count} experts.\n"
    )
