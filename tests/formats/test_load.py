"""Naming a model on this machine."""

import shutil

import jax
import numpy as np
import pytest

from scops.errors import UserError
from scops.formats import load_model


def test_a_local_source_loads_again_from_anywhere(tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model("qwen2").parent)
    assert load_model("qwen2").source == str(tiny_model("qwen2"))


def test_a_folder_with_a_model_and_an_adapter_gives_the_logits_of_transformers(
    edited_folder, logits, torch, transformers, peft
):
    folder = edited_folder()
    load = transformers.AutoModelForCausalLM.from_pretrained
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(load(folder, dtype=torch.float32), settings).save_pretrained(folder)
    with torch.no_grad():
        expected = load(folder, dtype=torch.float32)(torch.arange(9)[None]).logits[0].numpy()
    for adapter in None, folder:
        loaded = load_model(folder, dtype="float32", adapter=adapter)
        assert loaded.lora.rank == 4
        np.testing.assert_allclose(logits(loaded, np.arange(9)), expected, atol=5e-4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no model was named"),
        ("./absent", "does not exist"),
        ("models/absent.gguf", "does not exist"),
        ("models", "did you mean models/llama.gguf"),
        ("models/text.txt", "not a GGUF file"),
        ("models/llama/model.safetensors", "name its folder"),
    ],
)
def test_what_is_not_a_model_gets_a_hint(tiny_model, tmp_path, monkeypatch, source, message):
    shutil.copytree(tiny_model("llama"), tmp_path / "models/llama")
    (tmp_path / "models/llama.gguf").touch()
    (tmp_path / "models/text.txt").write_text("An owl.")
    monkeypatch.chdir(tmp_path)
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


def test_quantizing_on_load_starts_from_the_stored_weights(tiny_model, caplog):
    dense = load_model(tiny_model("qwen2"))
    wide, narrow = (
        load_model(dense.source, quantize="q8_0", dtype=dtype) for dtype in ("float32", "float16")
    )
    jax.tree.map(np.testing.assert_array_equal, narrow.params, wide.params)
    assert (wide.params["embed_tokens"]["weight"].kind, wide.fingerprint) == (
        "Q8_0",
        dense.fingerprint,
    )
    assert (
        load_model(tiny_model("qwen2-Q8_0.gguf"), quantize="q6_k")
        .params["embed_tokens"]["weight"]
        .kind
        == "Q8_0"
    )
    assert caplog.text.count("quantized already") == 1
