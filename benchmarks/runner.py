"""Jobs prepare side by side, as many as the card holds. Then they are timed one at a time."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
CARD = 76  # GiB to share out. A job that asks for all of it runs alone, with JAX's usual allocator.
PATIENCE = 600  # seconds for a job to prepare, and again for its turn


@dataclass(frozen=True)
class Job:
    function: str  # as module:name, in this package; it takes a `Bench`, then the arguments
    arguments: tuple[str, ...] = ()
    memory: int = CARD  # about how many GiB it will hold on the card
    after: "Job | None" = None  # one that compiles for it first, in less memory

    def chain(self) -> "list[Job]":
        return [*(self.after.chain() if self.after else ()), self]

    def __str__(self) -> str:
        return " ".join([self.function, *self.arguments])


Record = Callable[[Job, str, float | str], None]  # takes a row's figure, or its error


def run(
    jobs: Mapping[Job, list[str]], scratch: Path, record: Record, *, alone: bool = False
) -> None:
    """Get from each job the rows that it is mapped to."""
    rehearsals = [
        link for job in jobs for link in job.chain()[:-1]
    ]  # They are the slowest, so they start together.
    everyone = dict.fromkeys([*rehearsals, *jobs])
    queue = [_Process(job, list(jobs.get(job, ())), scratch, record) for job in everyone]
    for process in queue:
        process.memory = CARD if alone else process.job.memory
    asyncio.run(_schedule(queue))


async def _schedule(queue: "list[_Process]") -> None:
    preparing: dict[asyncio.Task[bool], _Process] = {}
    waiting: list[_Process] = []
    try:
        while queue or preparing or waiting:
            for process in list(queue):
                live = [*preparing.values(), *waiting]
                fits = sum(other.memory for other in live) + process.memory <= CARD
                is_next = all(other.job != process.job.after for other in live + queue)
                if fits and is_next and len(preparing) < (os.cpu_count() or 1):
                    queue.remove(process)
                    preparing[asyncio.create_task(process.prepare())] = process
            if preparing:
                done, _ = await asyncio.wait(preparing, return_when=asyncio.FIRST_COMPLETED)
                waiting += [preparing[task] for task in done if task.result()]
                left = [preparing.pop(task) for task in done]
                ended = [process for process in left if process not in waiting]
            else:
                for process in waiting:
                    await process.take_turn()
                ended, waiting = waiting, []
            queue += [process for process in ended if process.deserves_retry()]
    finally:
        for process in [*preparing.values(), *waiting]:
            process.kill()


class _Process:
    def __init__(self, job: Job, rows: list[str], scratch: Path, record: Record) -> None:
        self.job, self.rows, self.scratch, self.record = job, rows, scratch, record
        self.memory, self.log = job.memory, scratch / f"{job}.log"
        self.child: asyncio.subprocess.Process | None = None

    async def prepare(self) -> bool:
        """Whether it now waits for its turn. If not, it has ended."""
        self.unanswered, self.started = list(self.rows), time.time()
        order = [self.job.function, self.job.arguments, self.rows, str(self.scratch), self.started]
        sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if self.memory < CARD else {}
        with self.log.open("w") as log:
            self.child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "benchmarks.worker", json.dumps(order)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                env=os.environ | sharing,
                start_new_session=True,
                limit=2**26,  # A compiler's error can be long.
            )
        return await self._listen()

    async def take_turn(self) -> None:
        assert self.child and self.child.stdin
        self.child.stdin.write(b"\n")
        await self._listen()

    def deserves_retry(self) -> bool:
        """If it ran out of memory in company, make it ready to try its missing rows alone."""
        log = self.log.read_text(errors="replace").lower().replace("_", " ")
        if (
            self.rows
            and self.memory < CARD
            and ("resource exhausted" in log or "out of memory" in log)
        ):
            self.memory = CARD
            return True
        return False

    def kill(self) -> None:
        """With any process that it started."""
        if self.child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)

    async def _listen(self) -> bool:
        assert self.child and self.child.stdout
        try:
            async with asyncio.timeout(PATIENCE):
                async for line in self.child.stdout:
                    if "ready" in (message := json.loads(line)):
                        return True
                    self.unanswered.remove(row := message["row"])
                    self.record(self.job, row, message.get("error") or message["value"])
                    if "value" in message:
                        self.rows.remove(row)
                ending = f"it ended with status {await self.child.wait()}"
        except TimeoutError:
            ending = f"it was stopped after {PATIENCE} s"
        self.kill()
        await self.child.wait()
        if self.rows or self.child.returncode:
            tail = self.log.read_text(errors="replace")[-1500:]
            print(
                f"--- {self.job}: {ending}. The end of {self.log}:\n{tail}",
                file=sys.stderr,
                flush=True,
            )
        for row in self.unanswered:
            self.record(self.job, row, f"{self.job} gave no figure: {ending}")
        return False
