"""Where a step's time goes: its trace, joined with the work of each instruction of its program."""

import gzip
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax

from scops.errors import UserError
from scops.inspection.costs import Cost, Occupancy, cost_of
from scops.inspection.hlo import Program
from scops.inspection.matching import match
from scops.inspection.timeline import Timeline, read_timeline
from scops.inspection.timing import Limits, measure_limits, seconds_per_call
from scops.inspection.workloads import Workload
from scops.training.progress import peak_memory

TRACED_CALLS = 2
TIMED_SECONDS = 1.0


class Row(NamedTuple):
    """Sums over one step."""

    name: str
    calls: float
    seconds: float
    flops: float
    bytes: float
    least_seconds: float  # if each call ran at the device's roofline

    @classmethod
    def total(cls, name: str, rows: Iterable["Row"]) -> "Row":
        return cls(name, *map(sum, zip(*(row[1:] for row in rows), strict=True)))


class Profile(NamedTuple):
    title: str
    device: str
    limits: Limits
    step_seconds: float  # by the clock, with the profiler off
    tokens: int
    layers: list[Row]
    ops: list[Row]
    kernels: float  # This and the next two are for one step.
    kernels_in_graphs: float
    graphs: float
    memory: dict[str, int]
    peak_memory: int
    trace: Path


def profile(make_workload: Callable[[], Workload], folder: Path) -> Profile:
    """Leaves the trace in a new subfolder of `folder`, with the program's text beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    work = make_workload()
    step_seconds = seconds_per_call(work.call, TIMED_SECONDS) / work.steps
    trace = _record(work, folder)
    text = work.compiled.as_text() or ""
    (trace.parent / "program.hlo.gz").write_bytes(gzip.compress(text.encode(), compresslevel=1))
    peak = peak_memory()
    work = work._replace(call=lambda: None)  # This frees its arrays, before the next are made.
    limits = measure_limits(work.dtype)

    program = Program(text)
    timeline = read_timeline(jax.profiler.ProfileData.from_file(str(trace)), program)
    if not timeline.kernels:
        raise UserError(
            f"{trace} holds no kernels. A GPU's profiler needs CUPTI, and permission to use it."
        )
    timeline = timeline._replace(kernels=match(timeline.kernels, program, TRACED_CALLS))
    steps = TRACED_CALLS * work.steps
    layers, ops = tabulate(timeline, program, work.occupancy, limits, steps)
    return Profile(
        title=f"{work.title}, in {jax.numpy.dtype(work.dtype)}",
        device=jax.local_devices()[0].device_kind,
        limits=limits,
        step_seconds=step_seconds,
        tokens=work.tokens,
        layers=layers,
        ops=ops,
        kernels=len(timeline.kernels) / steps,
        kernels_in_graphs=sum(kernel.in_graph for kernel in timeline.kernels) / steps,
        graphs=timeline.graphs / steps,
        memory=work.memory,
        peak_memory=peak,
        trace=trace,
    )


def tabulate(
    timeline: Timeline, program: Program, occupancy: Occupancy, limits: Limits, steps: int
) -> tuple[list[Row], list[Row]]:
    """Rows by layer, in the model's order, and by op, the slowest first."""
    seconds: dict[str, float] = defaultdict(float)
    launches: dict[str, Counter[str]] = defaultdict(Counter)
    for kernel, duration in zip(timeline.kernels, timeline.seconds(), strict=True):
        seconds[kernel.instruction or kernel.name] += duration
        launches[kernel.instruction or kernel.name][kernel.name] += 1

    layers, ops = defaultdict(list), defaultdict(list)
    for name, duration in seconds.items():
        instruction = program.instructions.get(name)
        cost = (
            cost_of(instruction, program, occupancy)
            if instruction
            else Cost("other", f"other: {name}", 0, 0)
        )
        calls = min(launches[name].values()) / steps  # One call may launch several kernels.
        flops, nbytes = calls * cost.flops, calls * cost.nbytes
        row = Row(name, calls, duration / steps, flops, nbytes, limits.least_seconds(flops, nbytes))
        layers[cost.layer].append(row)
        ops[cost.op].append(row)
    by_layer = [Row.total(name, layers[name]) for name in sorted(layers, key=_depth)]
    by_op = [Row.total(name, rows) for name, rows in ops.items()]
    return by_layer, sorted(by_op, key=lambda row: -row.seconds)


def _depth(layer: str) -> tuple[int, int | str]:
    if layer.startswith("layers_"):
        return 1, int(layer.removeprefix("layers_"))
    return {"embedding": 0, "rotation": 0, "other": 3}.get(layer, 2), layer


def _record(work: Workload, folder: Path) -> Path:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready([work.call() for _ in range(TRACED_CALLS)])
    return max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
