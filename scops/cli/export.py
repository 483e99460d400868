"""`scops export`"""

import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from scops.cli.options import Adapter, Json, Kernels, Model, not_empty, prepare

if TYPE_CHECKING:
    from scops.text import Tokenizer

logger = logging.getLogger(__name__)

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
    """Write a model for transformers, peft or llama.cpp, and measure how close it stays to its source."""
    compute_dtype = prepare(dtype, kernels)
    from scops.export import export_model, parse_target
    from scops.export.destination import check_destination
    from scops.formats import load_model
    from scops.formats.adapters import read_adapter
    from scops.generation.compare import distance, predict, probe_tokens

    # Whatever can be refused is refused before the model loads.
    out, target = out.expanduser(), quantize or (None if dtype.lower() == "auto" else dtype)
    target = target and parse_target(target, out, adapter_only)
    check_destination(out, force=force, sources=filter(None, (model, adapter)))

    loaded = load_model(model, adapter=adapter)
    target = export_model(loaded, out, quantize=target, adapter_only=adapter_only, force=force)
    logger.info("Wrote %s; reading it back.", out)

    tokens, tokenizer = probe_tokens(loaded), loaded.tokenizer
    expected = predict(loaded, tokens, compute_dtype, kernels)
    adapter_kl = None
    if loaded.lora:
        adapter_kl = distance(
            expected,
            predict(dataclasses.replace(loaded, lora=None), tokens, compute_dtype, kernels),
        ).kl
    if adapter_only:
        lora, lora_params = read_adapter(str(out), loaded.config)
        loaded = dataclasses.replace(loaded, lora=lora, lora_params=lora_params)
    else:
        del loaded  # The device need not have room for both.
        loaded = load_model(out)
        _check_tokenizer(tokenizer, loaded.tokenizer)
    found = distance(expected, predict(loaded, tokens, compute_dtype, kernels))

    if not math.isfinite(found.kl):
        logger.warning(
            "The predictions are not finite in %s, so the export could not be checked.",
            compute_dtype,
        )
    elif adapter_kl and not adapter_only and found.kl > adapter_kl / 2:
        logger.warning(
            "Rounding to %s rivals the adapter's own effect: try more bits, or --adapter-only.",
            target,
        )
    size = sum(
        path.stat().st_size for path in (out.iterdir() if out.is_dir() else [out]) if path.is_file()
    )
    report = {
        "path": str(out),
        "type": target,
        "bytes": size,
        "tokens": len(tokens),
        **found._asdict(),
    }
    (_print_json if as_json else _print_text)(report | {"adapter_kl": adapter_kl})


def _check_tokenizer(source: "Tokenizer | None", exported: "Tokenizer | None") -> None:
    from scops.generation.compare import probe_text

    if source and exported:
        added = " ".join(
            token.content for token in source.backend.get_added_tokens_decoder().values()
        )
        for what, text in ("plain text", probe_text()), ("text that holds special tokens", added):
            if source.encode(text) != exported.encode(text):
                logger.warning(
                    "The export's tokenizer splits %s differently from the source's.", what
                )


def _print_json(report: dict[str, Any]) -> None:
    is_undefined = {
        key: isinstance(value, float) and not math.isfinite(value) for key, value in report.items()
    }
    print(
        json.dumps({key: None if is_undefined[key] else value for key, value in report.items()})
    )  # JSON has no NaN.


def _print_text(report: dict[str, Any]) -> None:
    print("{path}: {type}, {0:,.1f} MiB".format(report["bytes"] / 2**20, **report))
    print(
        "against the source, on {tokens} tokens: KL {kl:.3g}, top-1 agreement {top1_agreement:.1%}".format(
            **report
        )
    )
    if report["adapter_kl"] is not None:
        print("for scale, the source without its adapter: KL {adapter_kl:.3g}".format(**report))
