"""`scops export`"""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import scops
from scops.cli.options import Adapter, Json, Kernels, Model, not_empty
from scops.cli.output import print_json

TYPES = "f32, f16 or bf16, and in a GGUF also q8_0, q6_k, q5_k_m or q4_k_m"


def export(
    model: Model,
    out: Annotated[
        Path, Argument(metavar="OUT", help="A name ending in .gguf, or else a Hugging Face folder.")
    ],
    quantize: Annotated[
        str | None,
        Option(metavar="TYPE", callback=not_empty, help=f"How to store the weights: {TYPES}."),
    ] = None,
    adapter_only: Annotated[
        bool, Option("--adapter-only", help="Write the adapter alone, not merged.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace OUT if it exists.")] = False,
    dtype: Annotated[
        str,
        Option(
            metavar="NAME",
            help="The type that the check computes in; without --quantize, also OUT's.",
        ),
    ] = "auto",
    adapter: Adapter = None,
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Write a model for transformers, peft or llama.cpp, and compare it with its source."""
    scops.configure_jax()
    report = scops.export_model(
        model,
        out,
        quantize=quantize,
        adapter=adapter,
        adapter_only=adapter_only,
        force=force,
        dtype=dtype,
        kernels=kernels,
    )
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    print(f"{report.path}: {report.type}, {report.bytes / 2**20:,.1f} MiB")
    print(
        f"against the source, on {report.tokens} tokens: KL {report.kl:.3g}, "
        f"top-1 agreement {report.top1_agreement:.1%}"
    )
    if report.adapter_kl is not None:
        print(f"for scale, the source without its adapter: KL {report.adapter_kl:.3g}")
