"""What only a real process can show."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def start(*args, folder, **options):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment.pop("PYTHONUNBUFFERED", None)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(
        [sys.executable, *map(str, args)], cwd=folder, env=environment, text=True, **options
    )


def python(*args, folder, **options):
    with start(*args, folder=folder, **options) as process:
        try:
            out, err = process.communicate(timeout=600)
        finally:
            process.kill()
    return subprocess.CompletedProcess(args, process.returncode, out, err)


@pytest.mark.parametrize(
    "program", [("-m", "scops.cli"), (ROOT / "train.py",), (ROOT / "infer.py",)]
)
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


def test_a_closed_standard_input_is_a_missing_prompt(tmp_path):
    done = python(ROOT / "infer.py", "model.gguf", folder=tmp_path, preexec_fn=lambda: os.close(0))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "there is no prompt" in done.stderr


@pytest.mark.slow
def test_no_notice_lands_inside_a_reply(llama, tmp_path):
    command = (
        ROOT / "infer.py",
        llama,
        "--prompt",
        "The",
        "--temperature",
        0,
        "--max-tokens",
        8,
    )
    apart = python(*command, folder=tmp_path)
    together = python(*command, folder=tmp_path, stderr=subprocess.STDOUT)
    assert apart.stdout.strip() and apart.stdout in together.stdout
    assert "\ncache attention: " in together.stdout


@pytest.fixture
def plot(tmp_path):
    """The quickest command that prints a result."""
    line = {
        "step": 1,
        "loss": 1.0,
        "grad_norm": 1.0,
        "lr": 1.0,
        "tokens": 1,
        "tokens_per_second": 1.0,
    }
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    return lambda stdout: python("-m", "scops.cli", "plot", ".", folder=tmp_path, stdout=stdout)


@pytest.mark.slow
def test_a_result_that_nobody_reads_ends_the_command_quietly(plot):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        done = plot(pipe)
    assert done.returncode == 1
    assert "Broken" not in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.slow
def test_a_result_that_does_not_fit_on_the_disk_is_an_error(plot):
    with Path("/dev/full").open("w") as full:
        done = plot(full)
    assert done.returncode == 2
    assert done.stderr.endswith("error: standard output: No space left on device\n")


@pytest.mark.slow
def test_a_run_saves_when_its_log_is_stopped_with_it(tmp_path):
    """As in `scops train ... 2>&1 | tee log`, where Ctrl-C reaches both."""
    (tmp_path / "text.txt").write_text("The owl hoots at night. " * 500)
    settings = "data.train=text.txt", "data.seq_len=16", "model.layers=1", "train.log_every=1"
    with start(ROOT / "train.py", "tiny", *settings, folder=tmp_path) as process:
        assert any(line.startswith("step 2/") for line in process.stderr)
        process.stderr.close()
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=600) == 128 + signal.SIGTERM
    assert list((tmp_path / "runs" / "tiny" / "checkpoints").glob("*/checksums.json"))


@pytest.mark.slow
def test_a_trained_run_generates_and_a_second_process_compiles_nothing(tmp_path):
    trained = python(ROOT / "train.py", "tiny", "train.steps=50", folder=tmp_path)
    assert trained.returncode == 0, trained.stderr

    def infer():
        done = python(
            ROOT / "infer.py",
            "runs/tiny",
            "--prompt",
            "The",
            "--seed",
            1,
            "--json",
            folder=tmp_path,
        )
        assert done.returncode == 0, done.stderr
        programs = (tmp_path / "cache" / "scops" / "compiled").iterdir()
        return json.loads(done.stdout)["ids"], sorted(
            p.name for p in programs if p.name.startswith("jit_decode_steps")
        )

    ids, programs = infer()
    assert ids and programs
    assert infer() == (ids, programs)


def test_training_does_not_wait_for_torch_to_import():
    code = "import sys, scops.training; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
