"""`scops plot`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def plot(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path, Option(metavar="FILE", help="A PNG, SVG or PDF file to write.")] = Path(
        "curves.png"
    ),
    by_tokens: Annotated[
        bool, Option("--by-tokens", help="Count tokens along the x axis, not steps.")
    ] = False,
) -> None:
    """Draw runs' loss, gradient norm, learning rate and throughput."""
    from scops.inspection import curves

    print(curves.plot(runs, out, by_tokens=by_tokens))
