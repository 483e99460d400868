"""Putting off the signals that end a process, until its run has saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

REQUESTS = (signal.SIGINT, signal.SIGTERM)
# A dropped terminal, and schedulers' notices. They count only where they would kill the process:
# not under `nohup`, and not if the program that trains has its own use for them.
NOTICES = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Collect the signals in a list instead of dying of them. A second Ctrl-C is not put off."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    fatal = [number for number in NOTICES if signal.getsignal(number) == signal.SIG_DFL]
    with contextlib.ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in (*REQUESTS, *fatal):
                restoring.callback(signal.signal, number, signal.signal(number, note))
        yield received
