"""What every command that takes a MODEL shares."""

from typing import Annotated

from typer import Argument, CallbackParam, Option

from scops.errors import UserError


def not_empty(param: CallbackParam, value: str | None) -> str | None:
    """An unset shell variable must not pass for an option left out: the result would look right."""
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
Kernels = Annotated[str, Option(metavar="NAME", help="auto, pallas, triton or xla.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
