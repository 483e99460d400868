"""format_1/ holds runs as format version 1 wrote them, at step 2.

They must never be made again.
"""

import json
import shutil
from pathlib import Path

import gguf
import pytest
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from scops import load
from scops.config import load_config
from scops.errors import UserError
from scops.formats import load_model
from scops.store.checksums import checksums
from scops.store.record import RunRecord
from scops.training import train
from scops.training.folder import RunFolder
from scops.training.job import prepare
from scops.training.resuming import require_same_run
from scops.training.saving import restore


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


def test_a_run_is_refused_by_a_model_with_other_weights(run):
    edit_json(run / "run.json", lambda record: record["model"].update(architecture="qwen3"))
    message = r"other model code: .*[qk]_norm/weight is absent there, and \(4,\) here"
    with pytest.raises(UserError, match=message):
        load_model(run)
    job = prepare(load_config(run / "config.yaml", ["model.architecture=qwen3"]), resumes=True)
    with pytest.raises(UserError, match=message):
        restore(job, RunFolder(run).checkpoints.at(2))


def restart(run, *overrides):
    """All that a resume does before its first step."""
    job = prepare(load_config(run / "config.yaml", overrides), resumes=True)
    require_same_run(job, RunFolder(run))
    RunFolder(run).begin(job, 2)


def edit_json(path, edit):
    fields = json.loads(path.read_text())
    edit(fields)
    path.write_text(json.dumps(fields))


def edit_base(key, kind, value):
    reader = gguf.GGUFReader(Path("base.gguf").rename("original.gguf"))
    writer = gguf.GGUFWriter("base.gguf", "qwen3")
    copy_with_new_metadata(reader, writer, {key: MetadataDetails(kind, value)}, [])


def test_a_resume_migrates_the_record_and_loses_none_of_it(run, monkeypatch, caplog):
    monkeypatch.chdir("lora")
    old = json.loads((run / "run.json").read_text())
    restart(run)
    new = json.loads((run / "run.json").read_text())

    assert (new["scops_run_format"], new["started_in_format"]) == (2, 1)
    assert (
        old["model"].items() <= new["model"].items() and old["lora"].items() <= new["lora"].items()
    )
    for name in "data_fingerprint", "seed", "batch_size", "seq_len", "optimizer", "loss":
        assert new[name] == old[name]
    assert "earlier version" not in caplog.text and load_model(run).lora.rank == 2


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_base_whose_yarn_settings_change_is_noticed(run, monkeypatch, is_migrated):
    monkeypatch.chdir("lora")
    if is_migrated:
        restart(run)
    edit_base("qwen3.rope.scaling.original_context_length", gguf.GGUFValueType.UINT32, 32)
    with pytest.raises(UserError, match="has changed"):
        load_model(run)
    with pytest.raises(UserError, match=r"model\.rope_scaling: was"):
        restart(run)


def test_a_corrected_amplitude_and_stop_ids_are_named_once(run, monkeypatch, caplog):
    monkeypatch.chdir("lora")
    edit_base("qwen3.rope.scaling.yarn_attn_factor", gguf.GGUFValueType.FLOAT32, 0.875)

    def as_it_was_read(record):
        record["model"]["rope_scaling"]["attention_factor"] = 0.875
        record["tokenizer_checksums"] = checksums(run / "tokenizer")

    edit_json(run / "tokenizer/generation_config.json", lambda old: old.update(eos_token_id=[0, 1]))
    edit_json(run / "run.json", as_it_was_read)
    assert load_model(run).config.rope_scaling.attention_factor == 0.875

    restart(run)
    restart(run)
    (warning,) = (message for message in caplog.messages if "earlier version" in message)
    assert "attention_factor=0.875" in warning and "the tokenizer's fingerprint" in warning
    assert load_model(run).tokenizer.stop_ids == (0, 2)


def test_a_corrected_reading_of_the_data_is_named_and_other_data_refused(run, monkeypatch, caplog):
    monkeypatch.chdir("lora")
    masked = Path("masked_run")
    with pytest.raises(UserError, match="the training data's fingerprint"):
        restart(run, "data.train=masked.jsonl")
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("barn", "oak"))
    with pytest.raises(UserError, match="the training data's fingerprint"):
        restart(run)

    restart(masked)  # It is finished, so it stays as it is.
    assert RunRecord.read(masked).format == 1
    caplog.clear()
    restart(masked, "train.steps=3")
    restart(masked)
    (warning,) = (message for message in caplog.messages if "earlier version" in message)
    assert "the training data's fingerprint: was" in warning

    Path("masked.jsonl").write_text(Path("masked.jsonl").read_text().replace("barn", "oak"))
    with pytest.raises(UserError, match="the training data's fingerprint"):
        restart(masked)
