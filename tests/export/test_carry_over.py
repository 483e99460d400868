"""An export keeps all that it has no reason to change."""

import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest

from scops.export import export_model
from scops.formats import load_model, load_tokenizer
from scops.formats.gguf.file import read_gguf

TOOL_USE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
CUE = "{% if add_generation_prompt %}>{% endif %}"
SAMPLING = {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
Type = gguf.GGUFValueType


def described(path):
    """Each key's types and value, as the gguf package reads them."""
    fields = gguf.GGUFReader(path).fields
    return {
        key: (f.types, f.contents()) for key, f in fields.items() if not key.startswith("GGUF.")
    }


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def published_gguf(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("published") / "base.gguf"
    reader = gguf.GGUFReader(tiny_model("qwen2-Q8_0.gguf"))
    writer = gguf.GGUFWriter(path, "qwen2")
    for key, (types, value) in described(tiny_model("qwen2-Q8_0.gguf")).items():
        if key not in ("general.architecture", "general.name"):
            writer.add_key_value(key, value, *types)
    writer.add_name("Tide Tables")
    writer.add_license("mit")
    writer.add_tags(["owls", "tides"])
    writer.add_key_value("general.sampling.top_k", 20, Type.INT32)
    writer.add_key_value("general.sampling.mirostat_tau", 0.5, Type.FLOAT32)
    writer.add_key_value("tokenizer.ggml.fim_pre_token_id", 509, Type.UINT32)
    writer.add_key_value("tokenizer.chat_template.tool_use", TOOL_USE + CUE, Type.STRING)
    writer.add_key_value("publisher.sizes", [1, 2], Type.ARRAY, Type.UINT64)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def published_folder(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path_factory.mktemp("published") / "base")
    default = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    templates = {"default": default, "tool_use": TOOL_USE + CUE}
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    update_json(folder / "tokenizer_config.json", chat_template=listed)
    update_json(folder / "generation_config.json", **SAMPLING)
    update_json(folder / "config.json", publisher="owls", attention_dropout=0.25)
    (folder / "LICENSE").write_text("Use it well.")
    return folder


def test_a_gguf_keeps_every_key_and_type_whatever_the_file_is_called(published_gguf, tmp_path):
    export_model(load_model(published_gguf), tmp_path / "phi3-distilled.gguf", quantize="q8_0")
    assert described(tmp_path / "phi3-distilled.gguf") == described(published_gguf)


def test_what_has_changed_is_written_anew(published_gguf, tmp_path):
    model = load_model(published_gguf)
    config = dataclasses.replace(model.config, max_length=99)
    tokenizer = model.tokenizer.with_template("{{ messages[0].content }}" + CUE)
    model = dataclasses.replace(model, config=config, tokenizer=tokenizer)
    export_model(model, tmp_path / "out.gguf", quantize="q8_0")
    changed = described(published_gguf)
    changed["qwen2.context_length"] = [Type.UINT32], 99
    changed["tokenizer.chat_template"] = [Type.STRING], tokenizer.chat_template
    del changed["tokenizer.chat_template.tool_use"]
    assert described(tmp_path / "out.gguf") == changed


@pytest.mark.parametrize("is_renamed", [False, True])
def test_another_tokenizer_keeps_the_roles_of_the_tokens_that_it_keeps(
    is_renamed, published_gguf, tiny_model, tmp_path
):
    text = (tiny_model("qwen2") / "tokenizer.json").read_text()
    renamed = text.replace("<|begin_of_text|>", "<|tide|>")
    (tmp_path / "tokenizer.json").write_text(renamed if is_renamed else text)
    model = dataclasses.replace(load_model(published_gguf), tokenizer=load_tokenizer(tmp_path))
    export_model(model, tmp_path / "out.gguf", quantize="q8_0")
    role = read_gguf(tmp_path / "out.gguf").metadata.get("tokenizer.ggml.fim_pre_token_id")
    assert role == (None if is_renamed else 509)


def test_a_folder_keeps_its_config_sampling_templates_and_licence(
    published_folder, transformers, tmp_path
):
    export_model(load_model(published_folder), tmp_path)
    for name in "config.json", "generation_config.json":
        first = json.loads((published_folder / name).read_text())
        written = json.loads((tmp_path / name).read_text())
        kept = first.keys() - {"eos_token_id", "transformers_version", "_from_model_config"}
        assert {key: written[key] for key in kept} == {key: first[key] for key in kept}
    templates = transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert templates["tool_use"] == TOOL_USE + CUE
    assert (tmp_path / "LICENSE").read_text() == "Use it well."


def test_a_folders_sampling_and_templates_reach_a_gguf(published_folder, tmp_path):
    export_model(load_model(published_folder), tmp_path / "phi3.gguf")
    metadata = read_gguf(tmp_path / "phi3.gguf").metadata
    sampling = [metadata[f"general.sampling.{key}"] for key in ("temp", "top_k", "penalty_repeat")]
    assert sampling == [0.5, 20, 1.25]
    assert metadata["tokenizer.chat_template.tool_use"] == TOOL_USE + CUE
    assert metadata["general.name"] == "qwen2"


@pytest.mark.slow
def test_runs_carry_the_original_for_as_long_as_it_is_there(
    published_gguf, scops, tiny_model, tmp_path, caplog
):
    base = shutil.copyfile(published_gguf, tmp_path / "base.gguf")
    brief = f"data.train={tiny_model('text.txt')}", "data.seq_len=16", "data.valid_fraction=0"
    brief += "train.steps=1", "train.batch_size=1"
    for recipe, source in ("sft", base), ("lora", tmp_path / "sft"):
        done = scops("train", recipe, f"model.source={source}", f"out={tmp_path / recipe}", *brief)
        assert done.status == 0, done.err
        export_model(load_model(tmp_path / recipe), tmp_path / f"{recipe}.gguf", quantize="q8_0")
        assert described(tmp_path / f"{recipe}.gguf") == described(base)

    tuned = load_model(tmp_path / "sft")
    np.memmap(base, np.uint8, "r+")[-1] ^= 1
    export_model(tuned, tmp_path / "orphan.gguf")
    assert "is gone or has changed" in caplog.text
    metadata = read_gguf(tmp_path / "orphan.gguf").metadata
    assert "general.license" not in metadata
    assert metadata["tokenizer.ggml.fim_pre_token_id"] == 509  # The run's tokenizer holds this.
