"""format_2/ holds a run as format version 2 wrote it, at step 2 of 4. It must never be made again.

It is a LoRA run on a hybrid's checkpoint, of which only its own `base/` is left.
"""

import json
import shutil
from pathlib import Path

import pytest

from model import LoraConfig, ModelConfig, RopeScaling
from model.config import DeltaRuleConfig
from scops.config import load_config
from scops.formats import load_model
from scops.store.record import RunRecord
from scops.training import train


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_2", tmp_path / "copy"))
    return Path("run")


def test_it_opens_with_every_field_and_is_written_back_as_it_was(run):
    model = load_model(run)
    assert model.config == ModelConfig(
        *(270, 8, 2, 2, 2, 4, 8),
        max_length=64,
        architecture="qwen3_5",
        rope_scaling=RopeScaling("yarn", 2, 32),
        rope_dim=2,
        mixers=("delta_rule", "window"),
        sliding_window=6,
        delta_rule=DeltaRuleConfig(1, 2, 4, 4),
    )
    assert model.lora == LoraConfig(2, 4, ("in_proj_qkv", "v_proj"), ("input_layernorm",), (2,))
    assert model.lora_params["layers_0"]["linear_attn"]["in_proj_qkv"]["b"].any()
    assert RunRecord.read(run).to_json() == (run / "run.json").read_text()


@pytest.mark.slow
def test_it_resumes_to_the_losses_of_the_unbroken_run(run, logged):
    train(load_config(run / "config.yaml"))

    expected = map(json.loads, Path("unbroken_metrics.jsonl").read_text().splitlines())
    for line, unbroken in zip(logged(run), expected, strict=True):
        assert line == pytest.approx({key: unbroken[key] for key in line}, rel=1e-5)
