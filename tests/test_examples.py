import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


def figures(folder, label, name, *args):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, str(ROOT / "examples" / name), *args]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return [float(figure) for figure in re.findall(rf"{label} ?(\d+\.\d+)", done.stdout)]


def test_each_example_is_short_and_is_run_here():
    examples = list((ROOT / "examples").glob("*.py"))
    assert examples
    for path in examples:
        assert len(path.read_text().splitlines()) < 60
        assert f'"{path.name}"' in Path(__file__).read_text()


@pytest.mark.slow
def test_the_custom_loop_learns(folder):
    losses = figures(folder, "loss", "custom_loop.py", "50")
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.slow
def test_the_sweep_tells_its_rates_apart_and_plots_them(folder):
    losses = figures(
        folder, "validation loss", "lr_sweep.py", "train.steps=15", "train.valid_batches=2"
    )
    assert losses[0] > losses[1] > losses[2]
    assert (folder / "runs/sweep/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_another_flax_model_learns_a_task_that_needs_attention(folder):
    assert figures(folder, "accuracy", "own_flax_model.py")[-1] > 0.8


@pytest.mark.slow
def test_the_code_on_the_python_page_runs(folder):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL
    )
    (script := folder / "page.py").write_text(
        "\n".join(blocks).replace("train.steps=100", "train.steps=10")
    )
    [perplexity] = figures(folder, r"\n", script)
    assert 1 < perplexity < 2048
    assert (folder / "curves.png").exists() and (folder / "runs/lion/checkpoints/10").exists()
