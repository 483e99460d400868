"""Exporting a model, and reading the result back to measure how close it stays to its source."""

import dataclasses
import logging
import math
from pathlib import Path

from jax.typing import DTypeLike

from scops.export import export_model, parse_target
from scops.export.destination import check_destination
from scops.formats import load_model
from scops.formats.adapters import apply_adapter
from scops.generation.compare import distance, predict, probe_text, probe_tokens
from scops.text import Tokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ExportReport:
    path: str
    type: str
    bytes: int
    tokens: int  # that the next three were measured on
    kl: float  # from the source to the export, in nats a token
    top1_agreement: float
    adapter_kl: float | None  # from the source to itself without its adapter, for scale


def export_and_check(
    source: str | Path,
    out: Path,
    *,
    target: str | None,
    adapter: str | Path | None,
    adapter_only: bool,
    force: bool,
    dtype: DTypeLike,
    kernels: str,
) -> ExportReport:
    # Whatever can be refused is refused before the model loads.
    target = target and parse_target(target, out, adapter_only)
    check_destination(out, force=force, sources=[str(one) for one in (source, adapter) if one])

    model = load_model(source, adapter=adapter)
    target = export_model(model, out, quantize=target, adapter_only=adapter_only, force=force)
    logger.info("Wrote %s; reading it back.", out)

    tokens = probe_tokens(model)
    expected = predict(model, tokens, dtype, kernels)
    adapter_kl = None
    if model.lora:
        model = dataclasses.replace(model, lora=None, lora_params=None)
        adapter_kl = distance(expected, predict(model, tokens, dtype, kernels)).kl
    if adapter_only:
        model = apply_adapter(model, str(out))
    else:
        tokenizer = model.tokenizer
        del model  # The device need not hold both.
        model = load_model(out)
        _compare_tokenizers(tokenizer, model.tokenizer)
    kl, agreement = distance(expected, predict(model, tokens, dtype, kernels))

    if not math.isfinite(kl):
        logger.warning(
            "The predictions are not finite in %s, so the export could not be checked.", dtype
        )
    elif adapter_kl and not adapter_only and kl > adapter_kl / 2:
        logger.warning(
            "Rounding to %s rivals the adapter's own effect: try more bits, or --adapter-only.",
            target,
        )
    size = sum(path.stat().st_size for path in [out, *out.rglob("*")] if path.is_file())
    return ExportReport(str(out), target, size, len(tokens), kl, agreement, adapter_kl)


def _compare_tokenizers(source: Tokenizer | None, exported: Tokenizer | None) -> None:
    if source and exported:
        added = source.backend.get_added_tokens_decoder().values()
        texts = {
            "plain text": probe_text(),
            "text that holds special tokens": " ".join(token.content for token in added),
        }
        for what, text in texts.items():
            if source.encode(text) != exported.encode(text):
                logger.warning(
                    "The export's tokenizer splits %s differently from the source's.", what
                )
