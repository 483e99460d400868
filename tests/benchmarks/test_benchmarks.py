import json
import os
import subprocess
import sys

import gguf
import pytest

from benchmarks import results, runner
from benchmarks.peers.recorded import RECORDED
from benchmarks.rows import ROWS
from benchmarks.shapes import Shape
from benchmarks.synthetic import bytes_per_token, synthetic_gguf

BY_NAME = {row.name: row for row in ROWS}


@pytest.mark.parametrize(
    "names",
    [
        ["norm/65536x768", "matvec/q4_k/4096x4096"],
        pytest.param(
            ["attention/64x1024", "attention/packed", "delta_rule", "quantize"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [
                "generation/8b-q4_k_m/adapter",
                "generation/8b-q4_k_m/memory",
                "generation/9b-mixed/memory",
            ],
            marks=pytest.mark.slow,
        ),
        pytest.param(["training/qlora", "training/qlora-dpo"], marks=pytest.mark.slow),
        pytest.param(["streams/35b-q4_k_m/read-16", "export"], marks=pytest.mark.slow),
        pytest.param(["grpo", "serving", "streams/8b-q4_k_m/adapters-64"], marks=pytest.mark.slow),
    ],
    ids=lambda names: names[0],
)
def test_smoke(names, tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--smoke",
        "--recorded",
        "--json",
        tmp_path / "out.json",
        *names,
    ]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=runner.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) >= len(names)
    assert all(row["value"] > 0 and name in done.stdout for name, row in rows.items())


@pytest.mark.slow
def test_a_failure_loses_no_other_row(tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPS_BENCHMARKS_SMOKE", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    jobs = {
        runner.Job("no_such:job", (), 1): ["a/b/c"],
        runner.Job("peers.jax_peer:attention", (), 1): [
            "attention/no-such/forward",
            "attention/8x2048/forward",
        ],
    }
    figures = {}
    runner.run(jobs, tmp_path, lambda _, row, figure: figures.update({row: figure}))
    assert "status 1" in figures["a/b/c"]
    assert "KeyError" in figures["attention/no-such/forward"]
    assert figures["attention/8x2048/forward"] > 0


def test_tables_mark_recorded_peers_and_turn_times_into_speedups():
    row = BY_NAME["matvec/q4_k/4096x4096"]
    figures = {(row.job, row.name): 4.0, (row.peers["PyTorch int4"], row.name): 8.0}
    _, first, second, *_ = results.tables(results.summarize([row], figures))
    assert first.split() == [
        "q4_k/4096x4096",
        "4",
        "us",
        "3.15",
        "79%",
        "PyTorch",
        "int4",
        "8",
        "2.00x",
    ]
    assert second.split() == ["cuBLAS", "bf16", "16*", "4.00x"]


def test_every_peer_has_a_recorded_figure_and_every_figure_a_row():
    recorded = {(who, name) for who, figures in RECORDED.items() for name in figures}
    assert {(who, row.name) for row in ROWS for who in row.peers} == recorded


def test_the_decode_limit_counts_the_files_own_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shape = Shape(256, 8, 4, 2, 256, 512, 1, 32, tied=False)
    tensors = gguf.GGUFReader(synthetic_gguf(shape, "q4_k_m")).tensors
    read = [
        tensor
        for tensor in tensors
        if len(tensor.shape) == 2 and tensor.name != "token_embd.weight"
    ]
    assert bytes_per_token(shape, "q4_k_m") == sum(tensor.n_bytes for tensor in read)
