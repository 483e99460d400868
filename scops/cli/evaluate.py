"""`scops eval`"""

from typing import Annotated

from typer import Argument, Option

import scops
from scops.cli.options import (
    Adapter,
    Dtype,
    Json,
    Kernels,
    Model,
    Quantize,
    Thinking,
    Tools,
    read_tools_file,
)
from scops.cli.output import print_json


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
    tools: Tools = None,
    thinking: Thinking = None,
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    quantize: Quantize = None,
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Measure perplexity on a text, or on the replies in conversations."""
    scops.configure_jax()
    offered = read_tools_file(tools)
    loaded = scops.load(model, dtype=dtype, adapter=adapter, quantize=quantize, kernels=kernels)
    score = loaded.score_file(file, seq_len=seq_len, tools=offered, thinking=thinking)
    if as_json:
        print_json(score._asdict() | {"perplexity": score.perplexity})
    else:
        print(
            f"perplexity {score.perplexity:.4f}, NLL {score.nll:.6f} nats, "
            f"over {score.tokens:,} tokens"
        )
