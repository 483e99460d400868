"""Putting off SIGTERM and Ctrl-C until a run can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGINT in a list instead of dying of them. A second Ctrl-C is not put off."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = (
        threading.current_thread() is threading.main_thread()
    )  # Python lets no other thread set a handler.
    before = {
        number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
