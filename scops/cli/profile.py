"""`scops profile`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import scops
from scops.cli.options import Adapter, Dtype, Json, Kernels, Quantize
from scops.cli.output import print_json, table
from scops.errors import UserError

if TYPE_CHECKING:
    from scops.inspection.profile import Profile, Row
    from scops.inspection.workloads import Workload

DEFAULT_CONTEXT = 256
OPS_SHOWN = 24


def profile(
    target: Annotated[
        str,
        Argument(
            metavar="CONFIG|MODEL",
            help="A config or recipe for a training step; a model for a decode step.",
        ),
    ],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
    ] = None,
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to save the trace.")] = Path(
        "profiles"
    ),
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Sequences to decode at once.")] = 1,
    context: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help=f"Tokens already in the cache: {DEFAULT_CONTEXT} if they fit."
        ),
    ] = None,
    temperature: Annotated[
        float, Option(metavar="T", help="0 decodes greedily; more runs the sampler.")
    ] = 0.0,
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    quantize: Quantize = None,
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Show where a training or decode step spends time and memory."""
    scops.configure_jax()
    from scops.api import load_weights
    from scops.generation import Engine, Sampling
    from scops.inspection import profile as profiling
    from scops.inspection.workloads import decode_step, training_step

    def training() -> "Workload":
        are_defaults = (batch_size, dtype, kernels) == (1, "auto", "auto")
        if not are_defaults or context or temperature or adapter or quantize:
            raise UserError(
                "those options are for a MODEL; "
                "change a config with KEY=VALUE, as in model.kernels=xla"
            )
        return training_step(scops.load_config(target, overrides or ()))

    def decoding() -> "Workload":
        if overrides:
            raise UserError(
                f"{target} is neither a config file nor a recipe, so it cannot take {overrides[0]}"
            )
        sampling = Sampling(temperature)
        loaded, transformer = load_weights(target, dtype, adapter, quantize, kernels)
        vocab_size = loaded.tokenizer.vocab_size if loaded.tokenizer else None
        engine = Engine(transformer, loaded.variables, vocab_size)
        filled = context or min(DEFAULT_CONTEXT, loaded.config.max_length // 2)
        return decode_step(engine, sampling, rows=batch_size, context=filled)

    result = profiling.profile(training if _is_config(target) else decoding, out.expanduser())
    (_print_json if as_json else _print_text)(result)


def _is_config(target: str) -> bool:
    from scops.config import recipe_names

    if (path := Path(target).expanduser()).is_file():
        with path.open("rb") as file:
            return file.read(4) != b"GGUF"
    return not path.exists() and (
        target.lower() in recipe_names() or path.suffix in (".yaml", ".yml")
    )


def _print_json(result: "Profile") -> None:
    nested = {
        "layers": [row._asdict() for row in result.layers],
        "ops": [row._asdict() for row in result.ops],
        "limits": result.limits._asdict(),
        "trace": str(result.trace),
    }
    print_json(result._asdict() | nested)


def _print_text(result: "Profile") -> None:
    from scops.inspection.profile import Row
    from scops.training.memory import in_units

    total = Row.total("total", result.layers)
    ops = result.ops[:OPS_SHOWN]
    if rest := result.ops[OPS_SHOWN:]:
        ops.append(Row.total(f"{len(rest)} more", rest))
    columns = "calls", "ms", "share", "TFLOP/s", "GB/s", "FLOP/byte", "of roofline"
    graphs = (
        f"{result.kernels_in_graphs:,.0f} of them replay "
        f"in {result.graphs:.3g} CUDA graph launch(es)"
    )
    memory = ", ".join(f"{kind} {in_units(size)}" for kind, size in result.memory.items())
    flops, bandwidth = result.limits
    print(
        f"{result.title}, on the {result.device}.\n",
        table(("layer", *columns), (_cells(row, total) for row in [*result.layers, total])) + "\n",
        table(("op", *columns), (_cells(row, total) for row in ops)) + "\n",
        f"Step     {1e3 * result.step_seconds:,.3f} ms untraced, "
        f"{result.tokens / result.step_seconds:,.0f} tokens/s; "
        f"the traced kernels add up to {total.seconds / result.step_seconds:.0%} of that",
        f"Kernels  {result.kernels:,.0f} a step; {graphs if result.graphs else 'no CUDA graph'}",
        f"Memory   {memory}; the process's peak {in_units(result.peak_memory)}",
        f"Roofline {flops / 1e12:.3g} TFLOP/s and {bandwidth / 1e9:,.0f} GB/s, measured just now",
        f"Trace    {result.trace.parent}",
        sep="\n",
    )


def _cells(row: "Row", total: "Row") -> list[str]:
    def ratio(above: float, below: float, style: str) -> str:
        return format(above / below, style) if above and below else "-"

    return [
        row.name[:60],
        f"{row.calls:,.0f}" if row.calls >= 1 else f"{row.calls:.2f}",
        f"{1e3 * row.seconds:,.3f}",
        f"{row.seconds / total.seconds:.1%}",
        ratio(row.flops / 1e12, row.seconds, ".3g"),
        ratio(row.bytes / 1e9, row.seconds, ",.0f"),
        ratio(row.flops, row.bytes, ",.1f"),
        ratio(row.least_seconds, row.seconds, ".0%"),
    ]
