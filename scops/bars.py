"""Progress bars. They draw on stderr, only if that is a terminal, and vanish when they end."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import Progress, ProgressColumn


def progress_bar(*columns: str | ProgressColumn, may_draw: bool = True) -> Progress:
    console = Console(stderr=True)
    is_hidden = not (may_draw and console.is_terminal)
    # rich would send what is printed meanwhile to its own console, which is stderr.
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden
    )


def tracked[Item](items: Iterable[Item], task: str, total: int | None = None) -> Iterator[Item]:
    with progress_bar() as bar:
        yield from bar.track(items, total, description=task)
