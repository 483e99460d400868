"""A job's own process. It prepares, waits for the card to be its own, and reports in JSON."""

import contextlib
import json
import os
import pkgutil
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

Measure = Callable[[], float]


@dataclass(frozen=True)
class Bench:
    rows: list[str]  # the rows that are wanted of this job
    scratch: Path  # a folder that all jobs share, new for each run
    started: float  # when this process was asked for
    pipe: TextIO

    def measure(self, prepare: Callable[..., Measure]) -> None:
        """Call `prepare` with the parts of each row's name; then, in turn, what that returned."""
        prepared = {}
        for row in self.rows:
            with self._failing_only(row):
                prepared[row] = prepare(*row.split("/")[1:])
        self.take_turn()
        for row, measure in prepared.items():
            with self._failing_only(row):
                self._send(row=row, value=measure())

    def report(self, **figures: float) -> None:
        """Give each wanted row the figure that the last part of its name names."""
        for row in self.rows:
            self._send(row=row, value=figures[row.rpartition("/")[2]])

    def take_turn(self) -> None:
        self._send(ready=True)
        if not sys.stdin.readline():
            sys.exit("The benchmark has ended.")

    @contextlib.contextmanager
    def _failing_only(self, row: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._send(row=row, error=f"{type(error).__name__}: {error}")

    def _send(self, **message: object) -> None:
        print(json.dumps(message), file=self.pipe, flush=True)


def seconds(
    call: Callable[[], Any], wait: Callable[[Any], Any], calls: int = 10, repeats: int = 5
) -> float:
    """The median time of a call, after a round to warm up. `wait` blocks on a round's result."""
    samples = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


if __name__ == "__main__":
    function, arguments, rows, scratch, started = json.loads(sys.argv[1])
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    pkgutil.resolve_name(f"benchmarks.{function}")(
        Bench(rows, Path(scratch), started, pipe), *arguments
    )
    os._exit(0)  # The next job is waiting, and tearing down takes seconds.
