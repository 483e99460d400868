"""format_1/ holds runs as format version 1 wrote them, stopped at step 2 of 4.

They must never be made again.
"""

import json
import shutil
from pathlib import Path

import pytest

from scops import load
from scops.config import load_config
from scops.formats import load_model
from scops.store.checksums import checksums
from scops.training import train


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    return Path("run")


def test_it_opens_and_resumes_to_the_losses_of_the_unbroken_run(run, logged):
    model = load_model(run)
    assert (
        model.config.width == 8
        and model.tokenizer.decode(model.tokenizer.encode("the owl")) == "the owl"
    )

    train(load_config(run / "config.yaml"))

    expected = map(json.loads, Path("unbroken_metrics.jsonl").read_text().splitlines())
    for line, unbroken in zip(logged(run), expected, strict=True):
        assert line == pytest.approx({key: unbroken[key] for key in line}, rel=1e-5)


def test_a_checkpoint_from_a_device_that_is_absent_opens(run):
    checkpoint = run / "checkpoints/2"
    for path in checkpoint.glob("*/_sharding"):
        assert "cpu:0" in path.read_text()
        path.write_text(path.read_text().replace("cpu:0", "cuda:7"))
    (checkpoint / "checksums.json").unlink()
    (checkpoint / "checksums.json").write_text(json.dumps(checksums(checkpoint)))

    assert load_model(run).params["norm"]["weight"].shape == (8,)
    assert (train(load_config(run / "config.yaml")) / "checkpoints/4").is_dir()


def test_a_lora_run_finds_its_gguf_and_resumes_to_the_same_losses(run, logged, monkeypatch):
    monkeypatch.chdir("lora")
    assert load(run).score_file("chats.jsonl") == pytest.approx((93, 5.774327), rel=1e-5)

    train(load_config(run / "config.yaml"))

    expected = map(json.loads, Path("unbroken_metrics.jsonl").read_text().splitlines())
    for line, unbroken in zip(logged(run), expected, strict=True):
        assert line == pytest.approx({key: unbroken[key] for key in line}, rel=1e-5)
