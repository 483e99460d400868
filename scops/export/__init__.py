"""Write a model or its adapter in another tool's format."""

from pathlib import Path

from scops.errors import UserError
from scops.export.destination import base_locations, check_destination, is_gguf_name, staged
from scops.export.weights import matrix_kinds
from scops.export.writers import (
    write_gguf_adapter,
    write_gguf_model,
    write_hf_model,
    write_peft_adapter,
)
from scops.formats.dtypes import SHORT_NAMES
from scops.formats.loaded import LoadedModel
from scops.formats.quantize import MIXES

__all__ = ["export_model"]

FLOAT_TARGETS = {name: short[-1] for full, short in SHORT_NAMES.items() for name in (full, *short)}


def export_model(
    model: LoadedModel,
    out: str | Path,
    *,
    quantize: str | None = None,
    adapter_only: bool = False,
    force: bool = False,
) -> str:
    """Write a GGUF file if `out` ends in .gguf, and otherwise a folder. Returns its type."""
    out = Path(out).expanduser()
    target = parse_target(quantize or _default_target(model, out, adapter_only), out, adapter_only)
    check_destination(out, force=force, sources=base_locations(model.source))
    if adapter_only and model.lora is None:
        raise UserError(
            f"{model.source} has no adapter to export: "
            "it is not a LoRA run, and no --adapter was given"
        )
    if is_gguf_name(out):
        write = write_gguf_adapter if adapter_only else write_gguf_model
    else:
        write = write_peft_adapter if adapter_only else write_hf_model
    try:
        with staged(out, force=force) as draft:
            write(model, draft, target)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror or error}") from None
    return target


def parse_target(name: str, out: Path, adapter_only: bool) -> str:
    """A float type (f32, f16 or bf16), or a mix of block types such as q4_k_m."""
    if target := FLOAT_TARGETS.get(name.lower()):
        return target
    if name.lower() not in MIXES:
        raise UserError(
            f"cannot export as {name!r}; choose from f32, f16, bf16, {', '.join(MIXES)}"
        )
    if adapter_only:
        raise UserError(f"an adapter is stored as f32, f16 or bf16, not {name}")
    if not is_gguf_name(out):
        raise UserError(
            f"only a GGUF holds {name}: end the name in .gguf, or choose f32, f16 or bf16"
        )
    return name.lower()


def _default_target(model: LoadedModel, out: Path, adapter_only: bool) -> str:
    if adapter_only:
        return "f32"
    kinds = {kind.lower() for kind in matrix_kinds(model).values()}
    if is_gguf_name(out):  # f16's three more bits keep more of a small adapter.
        return "bf16" if kinds == {"bf16"} and model.lora is None else "f16"
    # transformers computes in the type that it finds, and some models' activations overflow f16.
    return kinds.pop() if len(kinds) == 1 and kinds <= FLOAT_TARGETS.keys() else "bf16"
