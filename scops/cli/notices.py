"""Progress and warnings go to stderr, which leaves stdout to the results."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def notify(message: str) -> None:
    """Drops a message that cannot be shown: a run must still save after Ctrl-C ends its `tee`."""
    try:
        # Looked up each time, since a progress bar swaps sys.stderr to print above itself.
        print(message, file=sys.stderr)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Point a broken stream at nothing, or Python would fail on its buffer again as it exits."""
    with Path(os.devnull).open("wb") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


@contextlib.contextmanager
def kernel_notices_held() -> Iterator[None]:
    """Decoding chooses its kernels after the first token, and must not say so in mid-text."""
    logger = logging.getLogger("pallas_ops")
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    logger.addFilter(hold)
    try:
        yield
    finally:
        logger.removeFilter(hold)
        for record in held:
            logger.handle(record)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        notify(prefix + self.format(record))


@contextlib.contextmanager
def notices_on_stderr() -> Iterator[None]:
    handler = _Stderr()
    loggers = [logging.getLogger(name) for name in ("scops", "pallas_ops")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False  # A library's handler on the root would say everything twice.
    try:
        yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
            logger.removeHandler(handler)
            logger.propagate = True
