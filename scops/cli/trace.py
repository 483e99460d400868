"""`scops trace`"""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import scops
from scops.cli.options import Adapter, Dtype, Json, Kernels, Model, Quantize, not_empty
from scops.cli.output import print_json, table
from scops.errors import UserError

logger = logging.getLogger(__name__)


def trace(
    model: Model,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Run this text.")] = None,
    chat: Annotated[
        str | None, Option(metavar="TEXT", help="Run this, through the chat template.")
    ] = None,
    against: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            callback=not_empty,
            help="Compare with this model. --adapter and --quantize leave it alone.",
        ),
    ] = None,
    against_kernels: Annotated[
        str | None, Option(metavar="NAME", callback=not_empty, help="Compare with these kernels.")
    ] = None,
    against_dtype: Annotated[
        str | None, Option(metavar="NAME", callback=not_empty, help="Compare with this dtype.")
    ] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many predictions to show.")] = 5,
    save: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Save the arrays, for numpy.load.")
    ] = None,
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    quantize: Quantize = None,
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Show each layer's hidden state for a prompt, or compare two models layer by layer."""
    if (prompt is None) == (chat is None):
        raise UserError("give one of --prompt and --chat")
    if save and save.suffix != ".npz":
        raise UserError(f"--save needs a name that ends in .npz, not {save}")
    scops.configure_jax()
    from scops.api import load_weights
    from scops.arguments import compute_dtype
    from scops.generation import Prompt
    from scops.inspection.states import capture, findings, save_arrays

    other_dtype = against_dtype or dtype
    other_kernels = against_kernels or kernels
    compute_dtype(other_dtype, other_kernels)  # A mistake here should not wait for the first model.

    source: Any = prompt if chat is None else [{"role": "user", "content": chat}]
    first = scops.load(model, dtype=dtype, adapter=adapter, quantize=quantize, kernels=kernels)
    tokenizer = first.tokenizer
    ids = Prompt.of(source, tokenizer).ids
    states = capture(first.transformer, first.variables, ids)

    reference = None
    if against or against_kernels or against_dtype:
        shape = _shape(first.transformer.config)
        del first  # One model at a time on the device.
        changes = (None, None) if against else (adapter, quantize)
        other, transformer = load_weights(against or model, other_dtype, *changes, other_kernels)
        if _shape(other.config) != shape:
            raise UserError(f"{model} has {shape}, but {against} has {_shape(other.config)}")
        if other.tokenizer and Prompt.of(source, other.tokenizer).ids != ids:
            logger.warning(
                "%s would tokenize the prompt differently. Both are given the tokens of %s.",
                against,
                model,
            )
        reference = capture(transformer, other.variables, ids)

    if save:
        save_arrays(save.expanduser(), ids, states, reference)
    result = {"prompt_ids": ids} | findings(states, reference, tokenizer, top)
    (print_json if as_json else _print_text)(result)


def _shape(config: Any) -> str:
    return f"{config.layers} layers of width {config.width} and a vocabulary of {config.vocab_size}"


def _print_text(result: dict[str, Any]) -> None:
    print(f"{len(result['prompt_ids'])} tokens.\n\n{_table(result['layers'], 0)}\n")
    predictions = result["predictions"]
    print(_table(predictions, 1) if predictions else "The last logits are not finite.")
    if "kl" in result:
        print(
            f"\nKL {result['kl']:.3g} nats a token; "
            f"the same top prediction at {result['top1_agreement']:.1%}."
        )


def _table(rows: list[dict[str, Any]], text_column: int) -> str:
    header = [name.replace("_", " ") for name in rows[0]]
    cells = [[_cell(name, value) for name, value in row.items()] for row in rows]
    return table(header, cells, text_column=text_column)


def _cell(name: str, value: Any) -> str:
    if name in ("probability", "against"):
        return f"{value:.2%}"
    if name == "text":
        return repr(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
