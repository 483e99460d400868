"""`scops infer`"""

import logging
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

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
from scops.errors import UserError

if TYPE_CHECKING:
    from scops.text.conversation import Conversation

logger = logging.getLogger(__name__)


def infer(
    model: Model,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Continue this text.")] = None,
    chat: Annotated[
        str | None, Option(metavar="TEXT", help="Answer this, through the chat template.")
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system message of a chat.")
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Many prompts: one on each line, or JSON rows with prompt or messages.",
        ),
    ] = None,
    tools: Tools = None,
    thinking: Thinking = None,
    max_tokens: Annotated[
        int, Option(min=1, metavar="N", help="The most tokens to generate.")
    ] = 512,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.7,
    top_k: Annotated[
        int, Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")
    ] = 0,
    top_p: Annotated[
        float, Option(metavar="P", help="Keep the likeliest tokens that add up to P.")
    ] = 1.0,
    min_p: Annotated[
        float, Option(metavar="P", help="Keep tokens at least P times as likely as the best.")
    ] = 0.0,
    seed: Annotated[
        int | None, Option(metavar="N", help="Repeat a sample. Random if left out.")
    ] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")
    ] = None,
    batch_size: Annotated[
        int, Option(min=1, metavar="N", help="How many of --prompts run at once.")
    ] = 8,
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    quantize: Quantize = None,
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Generate text, or chat.

    With no --prompt, --chat or --prompts, a terminal gets an interactive chat, and a pipe is read
    as the prompt.
    """
    scops.configure_jax()
    from scops.cli.session import Session
    from scops.generation import Sampling

    sampling = Sampling(
        temperature, top_k, top_p, min_p, secrets.randbits(31) if seed is None else seed
    )
    sources = _sources(prompt, chat, prompts)
    offered = read_tools_file(tools)
    has_text = any(isinstance(source, str) for source in sources.values())
    for flag, value in {"--system": system, "--tools": tools, "--thinking": thinking}.items():
        if has_text and value is not None:
            raise UserError(
                f"{flag} needs a conversation: use --chat, or give each row of --prompts messages"
            )

    loaded = scops.load(model, dtype=dtype, adapter=adapter, quantize=quantize, kernels=kernels)
    session = Session(loaded, sampling, max_tokens, stop or (), system, offered, thinking, as_json)
    if sources:
        session.answer(sources, batch_size)
    else:
        session.converse()


def _sources(
    prompt: str | None, chat: str | None, file: Path | None
) -> dict[str, "str | Conversation"]:
    """Each prompt under the name that an error would give it; none for an interactive chat."""
    from scops.data.prompts import read_prompt, read_prompts
    from scops.text.encoding import decode

    if sum(given is not None for given in (prompt, chat, file)) > 1:
        raise UserError("give only one of --prompt, --chat and --prompts")
    if prompt is not None:
        return {"--prompt": prompt}
    if chat is not None:
        return {"--chat": read_prompt([{"role": "user", "content": chat}])}
    if file is not None:
        if {".csv", ".tsv"} & set(map(str.lower, file.suffixes)):  # Training reads tables.
            logger.warning(
                "%s is not read as a table: each whole line is a prompt, a header too. "
                "Use JSON rows.",
                file,
            )
        return read_prompts(file)
    if sys.stdin and sys.stdin.isatty():  # It is None when closed.
        return {}
    if piped := sys.stdin and decode(sys.stdin.buffer.read(), "standard input"):
        return {"standard input": piped}
    raise UserError("there is no prompt: give --prompt, --chat or --prompts, or pipe in some text")
