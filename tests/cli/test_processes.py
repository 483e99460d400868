"""What only a real process can show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def python(*args, folder):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("program", [("-m", "scops.cli"), (ROOT / "train.py",), (ROOT / "infer.py",)])
def test_help_imports_nothing_heavy(tmp_path, program):
    done = python("-X", "importtime", *program, "--help", folder=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, done.stdout[:6]) == (0, "Usage:")
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "tokenizers"}


def test_a_mistake_shows_no_traceback(tmp_path):
    done = python(ROOT / "train.py", "tiny", "train.stpes=3", folder=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "stpes" in done.stderr


@pytest.mark.slow
def test_a_trained_run_generates_and_a_second_process_compiles_nothing(tmp_path):
    trained = python(ROOT / "train.py", "tiny", "train.steps=50", folder=tmp_path)
    assert trained.returncode == 0, trained.stderr

    def infer():
        done = python(ROOT / "infer.py", "runs/tiny", "--prompt", "The", "--seed", 1, "--json", folder=tmp_path)
        assert done.returncode == 0, done.stderr
        programs = (tmp_path / "cache" / "scops" / "compiled").iterdir()
        return json.loads(done.stdout)["ids"], sorted(p.name for p in programs if p.name.startswith("jit_decode_steps"))

    ids, programs = infer()
    assert ids and programs
    assert infer() == (ids, programs)
