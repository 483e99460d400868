"""Real processes, real signals and a real refusal to write."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from scops.formats import load_model

pytestmark = pytest.mark.slow
TRAIN = Path(__file__).parents[2] / "train.py"
SETTINGS = [
    "train.steps=120",
    "checkpoint.every=6",
    "train.dtype=float16",
    "train.deterministic=true",
]


@pytest.fixture(scope="module")
def launch(small_yaml, tmp_path_factory):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}

    @contextlib.contextmanager
    def launch(out, *, prefix=(), stderr=subprocess.PIPE):
        command = [*prefix, sys.executable, TRAIN, small_yaml, f"out={out}", *SETTINGS]
        with subprocess.Popen(command, stderr=stderr, text=True, env=environment) as process:
            try:
                yield process
            finally:
                process.kill()

    return launch


def finish(launched):
    with launched as process:
        errors = process.communicate(timeout=600)[1]
    assert "Traceback" not in errors
    return process.returncode, errors


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def newest(out):
    return max(
        (int(path.name) for path in out.glob("checkpoints/*") if path.name.isdecimal()), default=0
    )


@pytest.fixture
def without_nohup():
    """Under `nohup` a child inherits an ignored SIGHUP, and rightly goes on."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_run_whose_terminal_hangs_up_saves(launch, logged, tmp_path, without_nohup):
    window, terminal = pty.openpty()
    os.set_blocking(window, False)

    def has_saved():
        with contextlib.suppress(BlockingIOError):
            os.read(window, 1 << 16)
        return newest(tmp_path)

    with launch(tmp_path, stderr=terminal) as process:
        os.close(terminal)
        wait_for(process, has_saved)
        os.close(window)
        process.send_signal(signal.SIGHUP)
        assert process.wait(timeout=600) == 128 + signal.SIGHUP
    assert newest(tmp_path) == logged(tmp_path)[-1]["step"] < 120


def test_a_run_ends_the_same_whatever_stops_it(launch, logged, tmp_path):
    calm, out = tmp_path / "calm", tmp_path / "stormy"
    assert finish(launch(calm))[0] == 0

    moments = [
        lambda: (out / "tokenizer").exists(),
        lambda: newest(out) and any(out.glob(f"checkpoints/{newest(out) + 6}.partial*")),
        lambda: newest(out) >= 24,
    ]
    for moment in moments:
        with launch(out) as process:
            wait_for(process, moment)
        assert process.returncode == -signal.SIGKILL

    # `ulimit -f` fails the checkpoint's writes as a full disk would.
    before = newest(out)
    status, errors = finish(launch(out, prefix=["sh", "-c", 'ulimit -f 32 && exec "$@"', "sh"]))
    assert status == 2 and f"The last good checkpoint is {out}/checkpoints/{before}" in errors

    with launch(out) as process:
        wait_for(process, lambda: newest(out) > before)
        process.send_signal(signal.SIGSTOP)
        status, errors = finish(launch(out))
        assert status == 2 and "another process is training" in errors
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGCONT)
        errors = process.communicate(timeout=600)[1]
    assert process.returncode == 143 and f"Stopped at step {newest(out)}, and saved" in errors

    assert finish(launch(out))[0] == 0
    assert logged(out) == logged(calm) and [line["step"] for line in logged(out)] == list(
        range(1, 121)
    )
    jax.tree.map(np.testing.assert_array_equal, load_model(out).params, load_model(calm).params)
