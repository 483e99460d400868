"""Runs that go on from an adapter, or that bring new tokens."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers

from scops.config import load_config
from scops.errors import UserError
from scops.export import export_model
from scops.formats import load_model
from scops.formats.adapters import apply_adapter
from scops.training import train
from scops.training.folder import RunFolder
from scops.training.job import prepare

TIDE = "<|tide|>"


@pytest.fixture(scope="module")
def tides(tiny_model, tmp_path_factory):
    """Makes configs for rows with a token that only `tides.tokenizer` has."""
    folder = tmp_path_factory.mktemp("tides")
    row = {"prompt": "High water?", "completion": f"{TIDE} 06:40"}
    (folder / "rows.jsonl").write_text((json.dumps(row) + "\n") * 4)
    shutil.copy(tiny_model("qwen2") / "tokenizer_config.json", folder)
    backend = tokenizers.Tokenizer.from_file(str(tiny_model("qwen2") / "tokenizer.json"))
    backend.add_special_tokens([TIDE])
    backend.save(str(folder / "tokenizer.json"))

    def config(out, source, *overrides):
        data = {"train": f"{folder}/rows.jsonl", "cache": f"{folder}/cache", "seq_len": 48}
        settings = [f"data={json.dumps(data)}", "data.valid_fraction=0", "train.batch_size=1"]
        settings += ["train.steps=2", "optimizer={lr: 1e-2, warmup_steps: 0}"]
        return load_config("lora", [*settings, f"out={out}", f"model.source={source}", *overrides])

    config.tokenizer = f"model.tokenizer={folder}"
    return config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "lora"),
    [
        ("qwen2-Q8_0.gguf", "lora={rank: 2, targets: [v_proj]}"),
        ("llama", "lora={rank: 2, targets: [all, lm_head]}"),
        ("llama", "lora=null"),
    ],
)
def test_a_new_token_trains_resumes_loads_and_exports(
    source,
    lora,
    tides,
    tiny_model,
    open_folder,
    assert_same_logits,
    tmp_path,
):
    def new_rows(variables):
        ends = [variables.get(name, {}) for name in ("embed_tokens", "lm_head")]
        return np.array([end.get("rows", end.get("weight"))[-1] for end in ends if end])

    settings = tmp_path / "run", tiny_model(source), tides.tokenizer, lora
    (before,) = map(new_rows, prepare(tides(*settings)).inherited.values())
    assert before.any(axis=1).all()
    for steps in 1, 2:
        model = load_model(train(tides(*settings, f"train.steps={steps}")))
        after = new_rows(model.lora_params or model.params)
        assert (np.abs(after - before).mean(axis=1) > 1e-4).all()
        before = after

    export_model(model, tmp_path / "folder", quantize="f32")
    assert_same_logits(model, open_folder(tmp_path / "folder"))
    export_model(model, tmp_path / "model.gguf", quantize="q8_0")
    served = load_model(tmp_path / "model.gguf")
    assert served.tokenizer.encode(TIDE) == [512] and served.config.vocab_size == 513
    embedding = served.params["embed_tokens"]["weight"].dequantize()
    np.testing.assert_allclose(embedding[512], after[0], atol=1e-3)


def test_a_spare_row_that_gets_a_new_token_trains_too(tides, tiny_model, tmp_path):
    for name in "tokenizer.json", "tokenizer_config.json":
        text = (tiny_model("qwen2") / name).read_text()
        (tmp_path / name).write_text(text.replace("<|begin_of_text|>", TIDE))
    unsaved = prepare(tides(tmp_path / "run", tiny_model("qwen2")))
    with RunFolder(tmp_path / "run").claimed():  # A start without the token, which never saved.
        RunFolder(tmp_path / "run").begin(unsaved, 0)
    job = prepare(tides(tmp_path / "run", tiny_model("qwen2"), f"model.tokenizer={tmp_path}"))
    assert job.record.lora.tokens == (509,) and job.record.model.vocab_size == 512
    row = job.frozen["params"]["embed_tokens"]["weight"][509]
    np.testing.assert_array_equal(job.inherited["lora"]["embed_tokens"]["rows"][0], row)


def test_a_bare_tokenizer_json_keeps_the_sources_template_and_ends(tides, tiny_model, tmp_path):
    shutil.copy(tiny_model("llama") / "tokenizer.json", tmp_path)
    settings = tmp_path / "run", tiny_model("llama")
    named = prepare(tides(*settings, f"model.tokenizer={tmp_path}"))
    assert named.tokenizer.fingerprint == prepare(tides(*settings)).tokenizer.fingerprint


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("llama", {"tokens": (3, 7)}),
        ("qwen2", {"tokens": (3, 7)}),
        ("qwen2", {"modules_to_save": ("embed_tokens",)}),
    ],
)
def test_saving_the_ends_whole_keeps_what_the_adapter_learned_in_them(
    family, own, tides, tiny, adapted, logits, monkeypatch, tmp_path
):
    first = adapted(tiny(family), targets=("q_proj",), **own)
    monkeypatch.setattr("scops.training.source.load_model", lambda *_, **__: first)
    more = "model.adapter=first", "lora.modules_to_save=[embed_tokens, lm_head]"
    job = prepare(tides(tmp_path, first.source, *more))
    second = dataclasses.replace(first, lora=job.record.lora, lora_params=job.inherited["lora"])
    tokens = [[1, 3, 7]]
    np.testing.assert_allclose(logits(second, tokens), logits(first, tokens), atol=1e-4)


@pytest.mark.parametrize("name", ["peft", "adapter.gguf"])
def test_training_starts_from_the_adapter_and_its_settings(
    name,
    tides,
    tiny_model,
    adapted,
    tmp_path,
    caplog,
):
    first = adapted(load_model(tiny_model("llama")), targets=("q_proj", "embed_tokens"))
    export_model(first, tmp_path / name, adapter_only=True)
    job = prepare(tides(tmp_path / "run", tiny_model("llama"), f"model.adapter={tmp_path / name}"))
    assert job.record.lora == first.lora and "keeps its own rank 4" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, job.inherited["lora"], first.lora_params)


@pytest.mark.slow
def test_a_run_goes_on_from_a_peft_adapter_and_another_from_that_run(tides, shared, tmp_path):
    base = shared / "models/llama"
    adapter = f"model.adapter={shared / 'cases/adapter_saved_head/adapter'}"
    first = load_model(train(tides(tmp_path / "first", base, adapter, "lora=null")))
    assert (first.lora.rank, first.lora.modules_to_save) == (2, ("lm_head",))

    job = prepare(tides(tmp_path / "second", base, f"model.adapter={tmp_path / 'first'}"))
    jax.tree.map(np.testing.assert_array_equal, job.inherited["lora"], first.lora_params)
    assert job.record.base.source == str(base)


@pytest.mark.slow
def test_a_run_that_went_on_from_a_lora_run_knows_the_first_base(
    tides, tiny, tiny_model, tmp_path, caplog
):
    settings = "lora={rank: 2, targets: [v_proj]}", "train.steps=1"
    first = train(tides(tmp_path / "first", tiny_model("qwen2"), *settings))
    second = train(tides(tmp_path / "second", first, *settings))
    base = load_model(second).base
    assert base.lora is None and base.fingerprint == tiny("qwen2").fingerprint

    assert apply_adapter(base, second).base is base
    assert "other weights" not in caplog.text
    apply_adapter(tiny("qwen2-Q8_0.gguf"), second)
    assert "other weights" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.targets=[q_proj, out_proj]", "has no out_proj"),
        ("lora.modules_to_save=[score]", "no score holds a weight"),
        ("lora.tokens=[512]", "past the model's 512 tokens"),
    ],
)
def test_a_part_that_the_model_lacks_is_refused(setting, message, tides, tiny_model, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(tides(tmp_path, tiny_model("llama"), setting))
