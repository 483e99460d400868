"""Compiling the step so that it fits: how much activation checkpointing, and what if none does."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax

from model.offloading import MANY_COPIES, CannotOffloadError
from model.sharding import FSDP
from model.transformer import REMAT_LEVELS
from pallas_ops.dispatch import quiet, repeatable
from scops.errors import UserError
from scops.runtime import CUBLAS_ONLY, host_memory
from scops.training.job import Job
from scops.training.objective import Rows, Variables
from scops.training.placement import device, device_bytes, nbytes, placed, whole
from scops.training.step import Step, TrainState

HEADROOM = 0.95  # The rest is for the next batch, validation and gaps between allocations.
PINNED_LIMIT, USUAL_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
FEW_LAYERS = 4  # Up to here, a compile costs too little to be worth foreseeing.


@dataclass(frozen=True)
class CompiledStep:
    step: Step
    run: jax.stages.Compiled

    @classmethod
    def of(
        cls, step: Step, state: TrainState, frozen: Variables, batch: Rows, options: dict[str, Any]
    ) -> Self:
        """From the arguments' shapes and shardings. The state is updated in place."""
        outputs = jax.tree.map(lambda leaf: leaf.sharding, state), whole(step.mesh)
        jitted = jax.jit(step.__call__, donate_argnums=0, out_shardings=outputs)
        options = options | MANY_COPIES if step.model.remat == "offload" else options
        return cls(step, jitted.lower(state, frozen, batch).compile(options))

    @cached_property
    def need(self) -> int:
        """The bytes on each device while it runs, its arguments included."""
        sizes: Any = self.run.memory_analysis()
        return sizes.argument_size_in_bytes + scratch_bytes(self.run)

    @cached_property
    def host_need(self) -> int:
        """The bytes of each device's offloaded activations."""
        sizes: Any = self.run.memory_analysis()
        return int(sizes.host_temp_size_in_bytes)


def scratch_bytes(program: jax.stages.Compiled) -> int:
    """What it needs beyond its arguments."""
    sizes: Any = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def compile_step(job: Job) -> CompiledStep:
    """At the `train.remat` that was asked for. `auto` takes the first that fits, or the last."""
    require_room(job, _resident(job))  # It takes no compile to see this much.
    *lighter, last = REMAT_LEVELS if job.config.train.remat == "auto" else [job.config.train.remat]
    for level in lighter:
        # Offloading asks much of the host, so it is only for a step that would else be refused.
        limit = room() if level == "full" else HEADROOM * room()
        if _resident(job) + _least_saved(job, level) > limit:
            continue
        try:
            compiled = _compile(job, level)
            if compiled.need <= limit:
                return compiled
        except jax.errors.JaxRuntimeError as error:  # XLA tries kernels on real buffers.
            if not _is_out_of_memory(error):
                raise
    try:
        compiled = _compile(job, last)
    except CannotOffloadError as error:  # A user's own objective may collect from the layers.
        raise UserError(shortage(job, room()) if lighter else f"train.{error}") from None
    _require_host_room(job, compiled)
    return compiled


def require_room(job: Job, need: int) -> None:
    if need > room():
        raise UserError(shortage(job, need))


def shortage(job: Job, need: int) -> str:
    """The need, the room, and what to change."""
    train = job.config.train
    resident = _resident(job)
    remedies = []
    if resident < room():
        if train.accumulation < (rows := _device_rows(job)):
            finer = next(n for n in range(train.accumulation + 1, rows + 1) if rows % n == 0)
            same = "" if job.step.objective.penalties else ", which gives the same result"
            remedies.append(f"train.accumulation={finer} or more{same}")
        if train.remat not in ("auto", REMAT_LEVELS[-1]):
            remedies.append("train.remat=auto")
        remedies.append("a shorter data.seq_len")
    if (job.mesh.shape[FSDP] if job.mesh else 1) < jax.device_count():
        remedies.append("a larger mesh.fsdp, to split the weights over more devices")
    if job.record.lora is None:
        remedies.append(
            "lora={}, to train only an adapter" if job.record.base else "a smaller model"
        )
    else:
        remedies.append("a quantized base (a GGUF, or model.quantize=q4_k_m) or a smaller one")
    return (
        f"Out of memory: a step needs {in_units(need)} or more, of which {in_units(resident)} are "
        f"weights and optimizer state, and this process has {in_units(room())} on the "
        f"{device().device_kind}. Try {'; or '.join(remedies)}."
    )


@contextlib.contextmanager
def explaining_exhaustion(job: Job | None = None, need: int = 0) -> Iterator[None]:
    """Turn the allocator's failure into advice: for a job's step, or else for loading a model."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_out_of_memory(error):
            raise
        advice = (
            shortage(job, need or _resident(job))
            if job
            else f"Out of memory: the model alone does not fit in the {in_units(room())} that this "
            f"process has on the {device().device_kind}. Try lora={{}} with model.quantize=q4_k_m, "
            "or a smaller model."
        )
        raise UserError(
            f"{advice} Is another program using the device? ({str(error).splitlines()[0]})"
        ) from None


def room() -> int:
    """The bytes that this process may use on its device."""
    return (device().memory_stats() or {}).get("bytes_limit") or host_memory()


def in_units(size: float) -> str:
    unit, name = (
        (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    )
    return f"{size / unit:.1f} {name}"


def _require_host_room(job: Job, compiled: CompiledStep) -> None:
    need = compiled.host_need * (len(job.mesh.local_devices) if job.mesh else 1)
    pinned = float(os.environ.get(PINNED_LIMIT, USUAL_PINNED_LIMIT)) * 2**30
    if need > min(host_memory(), pinned):
        raise UserError(
            f"Out of memory: train.remat=offload needs {in_units(need)} on the host, which has "
            f"{in_units(host_memory())}, and {PINNED_LIMIT} allows {in_units(pinned)}. "
            "Try a larger train.accumulation or a shorter data.seq_len."
        )


def _compile(job: Job, level: str) -> CompiledStep:
    step = dataclasses.replace(job.step, model=job.step.model.clone(remat=level))
    with repeatable(job.config.train.deterministic):
        frozen = placed(job.frozen, job.mesh)
        return CompiledStep.of(
            step, job.state_shapes, frozen, job.batch_shapes, compiler_options(job)
        )


def compiler_options(job: Job) -> dict[str, Any]:
    return CUBLAS_ONLY | (
        {"xla_gpu_deterministic_ops": True} if job.config.train.deterministic else {}
    )


def _least_saved(job: Job, level: str) -> float:
    """A low guess at the activations that the layers keep, from traces of the first few layers."""
    model = job.step.model
    if model.config.layers <= FEW_LAYERS:
        return 0
    rows = _device_rows(job) // job.step.accumulation
    micro_batch = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), job.batch_shapes
    )
    variables = job.state_shapes.weights, job.frozen
    weight_shapes = {leaf.shape for leaf in jax.tree.leaves(variables)}

    def saved(layers: int) -> int:
        short = model.clone(config=model.config.first_layers(layers), remat=level)
        sums = dataclasses.replace(job.step, model=short).sums

        def pull_back(weights: Variables, frozen: Variables, batch: Rows) -> Any:
            return jax.vjp(lambda weights: sums(weights | frozen, batch)["loss"], weights)[1]

        with quiet():
            residuals = jax.tree.leaves(jax.eval_shape(pull_back, *variables, micro_batch))
        return nbytes([leaf for leaf in residuals if leaf.shape not in weight_shapes])

    period = min(len(model.config.pattern), FEW_LAYERS)
    each_layer = (saved(1 + period) - saved(1)) / period
    # XLA recomputes cheap elementwise residuals inside its fusions, so it keeps only some of these.
    return each_layer * model.config.layers / 3


def _resident(job: Job) -> int:
    return device_bytes((job.state_shapes, placed(job.frozen, job.mesh)))


def _device_rows(job: Job) -> int:
    return len(jax.tree.leaves(job.batch_shapes)[0]) // job.devices


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)
