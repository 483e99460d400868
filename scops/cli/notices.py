"""Progress and warnings go to stderr, which leaves stdout to the results."""

import contextlib
import logging
import sys
from collections.abc import Iterator


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since a progress bar swaps sys.stderr to print above itself.
        print(prefix + self.format(record), file=sys.stderr)


@contextlib.contextmanager
def notices_on_stderr() -> Iterator[None]:
    handler, loggers = _Stderr(), [logging.getLogger(name) for name in ("scops", "pallas_ops")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False  # A library may give the root a handler, which would say everything twice.
    try:
        yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
            logger.removeHandler(handler)
            logger.propagate = True
