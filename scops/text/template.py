"""Chat templates, rendered by a worker process with limits on its time and memory."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from scops.errors import UserError

CPU_SECONDS = 2
MEMORY_BYTES = 512 << 20
MAX_GROWTH = 1 << 20  # characters that a template may write beyond twice its input

CHATML_END = "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>' + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class _Worker:
    """Runs `sandbox.py`, starting it on first use and again after a template has killed it."""

    def __init__(self) -> None:
        self.forget()
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.lock = threading.Lock()

    def ask(self, request: str) -> dict[str, str]:
        with self.lock:
            process = self.process = self.process or self._start()
            assert process.stdin and process.stdout
            reply = ""
            try:
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                    reply = process.stdout.readline()
            finally:
                if not reply:  # After Ctrl-C too, or the next request would get this one's reply.
                    self.stop()
        if reply:
            return json.loads(reply)
        if process.returncode == -signal.SIGPROF:
            return {"error": f"it ran for more than {CPU_SECONDS} seconds"}
        return {"error": f"the process that renders it ended with status {process.returncode}"}

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    @staticmethod
    def _start() -> subprocess.Popen[str]:
        limits = map(str, (CPU_SECONDS, MEMORY_BYTES, MAX_GROWTH))
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py")), *limits]
        # In a session of its own it misses the terminal's Ctrl-C. It ends when its stdin closes.
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )


_worker = _Worker()


def render(template: str, variables: Mapping[str, Any], *, now: datetime | None = None) -> str:
    """A value that JSON lacks, such as a date from Parquet, reaches the template as text."""
    request = [template, variables, (now or datetime.now()).isoformat()]
    try:
        reply = _worker.ask(json.dumps(request, default=str))
    except (RecursionError, TypeError, ValueError) as error:
        raise UserError(f"the conversation cannot be given to a chat template: {error}") from None
    if "error" in reply:
        raise UserError(f"the chat template failed: {reply['error']}")
    return reply["text"]
