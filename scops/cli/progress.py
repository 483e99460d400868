"""Progress on stderr: a bar on a terminal, and now and then a line in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

from scops.bars import progress_bar

if TYPE_CHECKING:
    from scops.generation import Engine

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_NOTICES = 10


@contextmanager
def progress(task: str, *, may_draw: bool = True) -> Iterator[Callable[..., None]]:
    """Gives `show(done, total, note="")`."""
    columns = task, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    bar = progress_bar(*columns, may_draw=may_draw)
    line = bar.add_task("", total=None)
    noticed = time.monotonic()

    def show(done: int, total: int, note: str = "") -> None:
        nonlocal noticed
        bar.update(line, completed=done, total=total, description=note)
        if bar.disable and time.monotonic() > noticed + SECONDS_BETWEEN_NOTICES:
            noticed = time.monotonic()
            logger.info("%s: %s of %s%s", task, f"{done:,}", f"{total:,}", note and f", {note}")

    with bar:
        yield show


def prepare(engine: "Engine", **options: Any) -> None:
    """`Engine.prepare`, with its progress shown."""
    start = time.monotonic()
    with progress("Compiling") as show:
        engine.prepare(**options, progress=show)
    logger.info("Compiled in %.1f s.", time.monotonic() - start)
