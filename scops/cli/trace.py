"""`scops trace`"""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from scops.cli.options import (
    Adapter,
    Dtype,
    Json,
    Kernels,
    Model,
    Quantize,
    load,
    not_empty,
    prepare,
    tokenizer_of,
)
from scops.cli.tables import table
from scops.errors import UserError

if TYPE_CHECKING:
    from scops.inspection.states import States
    from scops.text import Tokenizer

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
    other_dtype, other_kernels = against_dtype or dtype, against_kernels or kernels
    prepare(other_dtype, other_kernels, "--against-kernels" if against_kernels else "--kernels")
    from scops.generation import Prompt
    from scops.inspection.states import capture

    source: Any = prompt if chat is None else [{"role": "user", "content": chat}]
    loaded, transformer = load(model, dtype, adapter, quantize, kernels)
    tokenizer = tokenizer_of(loaded)
    ids = Prompt.of(source, tokenizer).ids
    states, reference = capture(transformer, loaded.variables, ids), None

    if against or against_kernels or against_dtype:
        shape = _shape(loaded.config)
        del loaded  # One model at a time on the device.
        changes = (None, None) if against else (adapter, quantize)
        loaded, transformer = load(against or model, other_dtype, *changes, other_kernels)
        if _shape(loaded.config) != shape:
            raise UserError(f"{model} has {shape}, but {against} has {_shape(loaded.config)}")
        if loaded.tokenizer and Prompt.of(source, loaded.tokenizer).ids != ids:
            logger.warning(
                "%s would tokenize the prompt differently. Both are given the tokens of %s.",
                against,
                model,
            )
        reference = capture(transformer, loaded.variables, ids)

    if save:
        _save(save.expanduser(), ids, states, reference)
    result = {"prompt_ids": ids} | _findings(states, reference, tokenizer, top)
    # JSON has no NaN or infinity, so they become null.
    print(
        json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None))
        if as_json
        else _as_text(result)
    )


def _shape(config: Any) -> str:
    return f"{config.layers} layers of width {config.width} and a vocabulary of {config.vocab_size}"


def _findings(
    states: "States", reference: "States | None", tokenizer: "Tokenizer", top: int
) -> dict[str, Any]:
    import numpy as np

    from scops.generation.compare import distance
    from scops.inspection.states import describe, differ

    layers = [
        {"name": name}
        | describe(state)
        | (differ(state, reference.hidden[name]) if reference else {})
        for name, state in states.hidden.items()
    ]
    ours, theirs = states.log_probabilities, reference.log_probabilities if reference else None
    likeliest = (
        np.argsort(-ours[-1], kind="stable")[:top].tolist() if np.isfinite(ours[-1]).any() else []
    )
    predictions = [
        {
            "id": token,
            "text": tokenizer.decode([token]),
            "probability": float(np.exp(ours[-1, token])),
        }
        | ({} if theirs is None else {"against": float(np.exp(theirs[-1, token]))})
        for token in likeliest
    ]
    return {"layers": layers, "predictions": predictions} | (
        {} if theirs is None else distance(theirs, ours)._asdict()
    )


def _save(path: Path, ids: list[int], states: "States", reference: "States | None") -> None:
    import numpy as np

    arrays: dict[str, Any] = {"prompt_ids": ids, **states.hidden, "logits": states.logits}
    if reference:
        arrays |= {
            f"against/{name}": array
            for name, array in (reference.hidden | {"logits": reference.logits}).items()
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def _as_text(result: dict[str, Any]) -> str:
    def tabulated(rows: list[dict[str, Any]], text_column: int) -> str:
        cells = [[_cell(name, value) for name, value in row.items()] for row in rows]
        return table(
            [name.replace("_", " ") for name in rows[0]], cells, text_columns=[text_column]
        )

    parts = [f"{len(result['prompt_ids'])} tokens.", tabulated(result["layers"], 0)]
    parts.append(
        tabulated(result["predictions"], 1)
        if result["predictions"]
        else "The last logits are not finite."
    )
    if "kl" in result:
        parts.append(
            f"KL {result['kl']:.3g} nats a token; the same top prediction at {result['top1_agreement']:.1%}."
        )
    return "\n\n".join(parts)


def _cell(name: str, value: Any) -> str:
    if name in ("probability", "against"):
        return f"{value:.2%}"
    return (
        repr(value)
        if name == "text"
        else f"{value:.4g}"
        if isinstance(value, float)
        else str(value)
    )
