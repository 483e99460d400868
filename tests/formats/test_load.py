"""Naming a model. The hub here is a local folder."""

import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

from scops.errors import UserError
from scops.formats import load_model, load_tokenizer


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Publishes a folder as owner/name, and returns the folder that downloads go to."""

    def publish(repository):
        cache = tmp_path / "cache"
        cache.mkdir()

        def download(repo, allow_patterns, tqdm_class):
            if repo != "owner/name":
                raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
            names = [path.name for path in repository.iterdir() if path.is_file()]
            for name in filter_repo_objects(names, allow_patterns=allow_patterns):
                shutil.copyfile(repository / name, cache / name)
            return str(cache)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return cache

    return publish


def test_a_hub_id_downloads_only_what_is_needed(hub, edited_folder):
    folder = edited_folder()
    for name in "consolidated.safetensors", "pytorch_model.bin", "modeling.py":
        (folder / name).touch()
    cache = hub(folder)
    assert load_tokenizer("owner/name").vocab_size == 512
    assert {path.suffix for path in cache.iterdir()} == {".json"}
    loaded = load_model("owner/name")
    assert (loaded.source, loaded.fingerprint) == ("owner/name", load_model(folder).fingerprint)
    assert [path.name for path in cache.iterdir() if path.suffix != ".json"] == [
        "model.safetensors"
    ]


def test_another_architecture_is_refused_before_its_weights_download(hub, edited_folder):
    cache = hub(edited_folder(model_type="gpt2"))
    with pytest.raises(UserError, match="'gpt2' is not supported"):
        load_model("owner/name")
    assert not list(cache.glob("*.safetensors"))


def test_an_adapter_on_the_hub_may_come_with_its_bases_config(
    hub, shared, peft, transformers, tmp_path
):
    base = transformers.AutoModelForCausalLM.from_pretrained(shared / "models/llama")
    peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"])).save_pretrained(
        tmp_path / "adapter"
    )
    base.config.save_pretrained(tmp_path / "adapter")
    hub(tmp_path / "adapter")
    assert load_model(shared / "models/llama", adapter="owner/name").lora.rank == 4


def test_a_gguf_on_the_hub(hub, shared):
    cache = hub(shared / "models")
    assert load_model("owner/name:qwen3-Q6_K.gguf").config.architecture == "qwen3"
    assert [path.name for path in cache.iterdir()] == ["qwen3-Q6_K.gguf"]
    for source, message in [
        ("owner/name", "write owner/name:FILE.gguf"),
        ("owner/name:absent.gguf", "has no file absent.gguf"),
        ("owner/other", "could not be downloaded: no connection"),
    ]:
        with pytest.raises(UserError, match=message):
            load_model(source)


def test_a_mistyped_path_that_looks_like_a_hub_id_gets_the_nearest_name(hub, shared, monkeypatch):
    hub(shared / "models")
    monkeypatch.chdir(shared)
    with pytest.raises(
        UserError, match=r"^models/lama does not exist\. Did you mean models/llama\?.*no connection"
    ):
        load_model("models/lama")


def test_every_shard_of_a_gguf_on_the_hub_is_downloaded(hub, shards):
    hub(shards[0].parent)
    assert load_model(f"owner/name:{shards[0].name}").config.layers == 2


def test_a_local_source_loads_again_from_anywhere(shared, monkeypatch):
    monkeypatch.chdir(shared)
    assert load_model("models/qwen2").source == str(shared / "models/qwen2")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no model was named"),
        ("./absent", "does not exist"),
        ("models/absent.gguf", "does not exist"),
        ("models", "did you mean models/llama-Q4_K_M.gguf"),
        ("models/text.txt", "not a GGUF file"),
        ("models/llama/model.safetensors", "name its folder"),
    ],
)
def test_what_is_not_a_model_gets_a_hint(shared, monkeypatch, source, message):
    monkeypatch.chdir(shared)
    with pytest.raises(UserError, match=message):
        load_model(source)


def test_loaded_weights_outlive_their_file(edited_folder, edited_gguf):
    folder, packed = edited_folder(), edited_gguf()
    for source, path in (folder, folder / "model.safetensors"), (packed, packed):
        params = load_model(source).params
        expected = jax.tree.map(np.array, params)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        jax.tree.map(np.testing.assert_array_equal, params, expected)


def test_quantizing_on_load_starts_from_the_stored_weights(shared, caplog):
    dense = load_model(shared / "models/qwen2")
    wide, narrow = (
        load_model(dense.source, quantize="q8_0", dtype=dtype) for dtype in ("float32", "float16")
    )
    jax.tree.map(np.testing.assert_array_equal, narrow.params, wide.params)
    assert (wide.params["embed_tokens"]["weight"].kind, wide.fingerprint) == (
        "Q8_0",
        dense.fingerprint,
    )
    assert (
        load_model(shared / "models/qwen3-Q6_K.gguf", quantize="q8_0")
        .params["embed_tokens"]["weight"]
        .kind
        == "Q6_K"
    )
    assert caplog.text.count("quantized already") == 1
