"""`scops eval`"""

import json
import math
from typing import Annotated

from typer import Argument, Option

from scops.cli.options import Adapter, Dtype, Json, Kernels, Model, Quantize, load, tokenizer_of


def evaluate(
    model: Model,
    file: Annotated[
        str,
        Argument(metavar="FILE", help="Text, or conversations in any form that training reads."),
    ],
    seq_len: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="Tokens in a window: 2048, or the model's context if less."
        ),
    ] = None,
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    quantize: Quantize = None,
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Measure perplexity on a text, or on the replies in conversations."""
    loaded, transformer = load(model, dtype, adapter, quantize, kernels)
    from rich.console import Console
    from rich.progress import track

    from scops import generation
    from scops.data import open_evaluation
    from scops.generation.evaluation import window_length

    dataset = open_evaluation(
        file, tokenizer_of(loaded), seq_len=window_length(seq_len, transformer)
    )
    console = Console(stderr=True)
    batches = track(
        dataset.batches(1),
        "Scoring",
        dataset.rows,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    score = generation.evaluate(transformer, loaded.variables, batches)
    if as_json:
        perplexity = (
            score.perplexity if math.isfinite(score.perplexity) else None
        )  # JSON has no infinity.
        print(json.dumps({"tokens": score.tokens, "nll": score.nll, "perplexity": perplexity}))
    else:
        print(
            f"perplexity {score.perplexity:.4f}, NLL {score.nll:.6f} nats, over {score.tokens:,} tokens"
        )
