"""What every command that takes a MODEL shares."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, CallbackParam, Option

from scops.errors import UserError
from scops.runtime import configure_jax

if TYPE_CHECKING:
    import numpy as np

    from model import Transformer
    from scops.formats import LoadedModel
    from scops.text import Tokenizer

KERNELS = ("auto", "pallas", "triton", "xla")


def not_empty(param: CallbackParam, value: str | None) -> str | None:
    """An unset shell variable must not pass for an option that was left out: the result would look right."""
    if value == "":
        raise UserError(f"{param.opts[0]} is empty: give it a value, or leave it out")
    return value


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A run folder, a Hugging Face folder, a hub id, a GGUF file or HUB-ID:FILE.gguf.",
    ),
]
Dtype = Annotated[str, Option(metavar="NAME", help="auto, float32, bfloat16 or float16.")]
Adapter = Annotated[
    str | None,
    Option(
        metavar="PATH",
        callback=not_empty,
        help="A LoRA adapter: a run, a PEFT folder, a hub id or a GGUF file.",
    ),
]
Quantize = Annotated[
    str | None,
    Option(
        metavar="TYPE",
        callback=not_empty,
        help="Quantize a dense model as it loads: q4_k_m, q5_k_m, q6_k or q8_0.",
    ),
]
Kernels = Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(KERNELS)}.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def prepare(dtype: str, kernels: str, kernels_option: str = "--kernels") -> "np.dtype":
    """Set JAX up, check that the kernels can run, and return the dtype to compute in."""
    if kernels not in KERNELS:
        raise UserError(f"{kernels_option} must be one of {', '.join(KERNELS)}, not {kernels!r}")
    configure_jax()
    from pallas_ops.dispatch import device_obstacle, dtype_obstacle
    from scops.formats import resolve_dtype

    compute_dtype = resolve_dtype(dtype)
    if kernels in ("pallas", "triton") and (
        obstacle := device_obstacle(kernels) or dtype_obstacle(compute_dtype)
    ):
        raise UserError(f"{kernels_option} {kernels} {obstacle}")
    return compute_dtype


def load(
    model: str, dtype: str, adapter: str | None, quantize: str | None, kernels: str
) -> "tuple[LoadedModel, Transformer]":
    compute_dtype = prepare(dtype, kernels)
    from scops.formats import load_model

    loaded = load_model(model, dtype=compute_dtype, adapter=adapter, quantize=quantize)
    return loaded, loaded.transformer(compute_dtype, kernels)


def tokenizer_of(loaded: "LoadedModel") -> "Tokenizer":
    if loaded.tokenizer is None:
        raise UserError(f"{loaded.source} has no tokenizer, so it cannot read or write text")
    return loaded.tokenizer
