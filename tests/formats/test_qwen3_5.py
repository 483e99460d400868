"""The two ways in which Qwen3.5 is stored, against transformers and llama.cpp."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file, save_file

from scops.errors import UserError
from scops.formats import load_model
from scops.formats.hf.config import config_from_hf, config_to_hf
from scops.formats.hf.layout import hf_name
from scops.formats.load import open_model

TEXT = "The scops owl hunts at night, over 12 dark woods and 345 old barns."


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return load_model(tiny_model("qwen3.5"), dtype=jnp.float32)


@pytest.fixture(scope="module")
def parts(tiny_model, gguf_contents):
    return gguf_contents(tiny_model("qwen3.5-f32.gguf"))


def test_a_folder_gives_the_logits_of_transformers(loaded, logits, torch, transformers):
    ids = loaded.tokenizer.encode(TEXT)
    config = transformers.AutoConfig.for_model(**config_to_hf(loaded.config))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        loaded.source, config=config, dtype=torch.float32
    )
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits[0].numpy()
    np.testing.assert_allclose(logits(loaded, ids), expected, atol=5e-4)


def test_a_written_gguf_means_the_same_to_llama_cpp(tiny_model, loaded, logits, llama_logits):
    path = tiny_model("qwen3.5-f32.gguf")
    ids = loaded.tokenizer.encode(TEXT)
    np.testing.assert_allclose(logits(loaded, ids)[-1], llama_logits(path, TEXT), atol=1e-3)
    np.testing.assert_allclose(logits(load_model(path), ids), logits(loaded, ids), atol=1e-4)


def test_a_folders_layouts_give_its_tensors_back(tiny_model, loaded):
    stored = load_file(tiny_model("qwen3.5") / "model.safetensors")
    for path, value in flatten_dict(loaded.params).items():
        written = loaded.config.family.hf.layout(path, loaded.config).to_file(np.asarray(value))
        np.testing.assert_allclose(written, stored[hf_name(path)].astype(np.float32), atol=1e-7)


@pytest.mark.parametrize("name", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"])
def test_an_adapters_factors_move_as_their_product_does(loaded, name):
    def to_file(leaf, values):
        path = "layers_0", "linear_attn", name, leaf
        return loaded.config.family.hf.layout(path, loaded.config).to_file(values)

    rows, columns = loaded.params["layers_0"]["linear_attn"][name]["weight"].shape
    random = np.random.default_rng(0)
    a = random.integers(9, size=(2, columns))
    b = random.integers(9, size=(rows, 2))
    np.testing.assert_array_equal(to_file("b", b) @ to_file("a", a), to_file("weight", b @ a))
    assert not np.array_equal(to_file("weight", b @ a), b @ a)


def test_a_multimodal_folder_gives_its_text_model_and_keeps_the_rest(loaded, edited_folder, caplog):
    folder = edited_folder("qwen3.5")
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    whole["tie_word_embeddings"] = text.pop("tie_word_embeddings")
    (folder / "config.json").write_text(json.dumps(whole))
    tensors = {
        name.replace("model.", "model.language_model."): value
        for name, value in load_file(folder / "model.safetensors").items()
    }
    others = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones((2, 3)))
    save_file(tensors | others, folder / "model.safetensors")

    nested = load_model(folder)
    assert (nested.config, nested.fingerprint) == (loaded.config, loaded.fingerprint)
    assert "Using the text model" in caplog.text
    assert (nested.origin.metadata, nested.origin.prefix) == (whole, "model.language_model.")
    assert nested.origin.untouched.keys() == others.keys()


@pytest.mark.parametrize("flags", [[True, False, False], None], ids=["listed", "interval"])
def test_a_block_for_multi_token_prediction_is_set_aside(
    tiny_model, parts, write_gguf, tmp_path, flags
):
    metadata, tensors = parts
    metadata = metadata | {
        "qwen35.block_count": 3,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": flags,
    }
    block = {
        name.replace("blk.1.", "blk.2."): tensor
        for name, tensor in tensors.items()
        if name.startswith("blk.1.")
    }
    block["blk.2.nextn.enorm.weight"] = np.ones(256, np.float32)
    stored = open_model(write_gguf(tmp_path / "whole.gguf", metadata, tensors | block))
    assert stored.fingerprint() == open_model(tiny_model("qwen3.5-f32.gguf")).fingerprint()
    assert stored.origin.untouched.keys() == block.keys()
    with pytest.raises(UserError, match="only a block for multi-token prediction"):
        load_model(write_gguf(tmp_path / "mtp.gguf", metadata, block))


def test_without_layer_types_every_fourth_layer_is_attention(loaded):
    content = config_to_hf(loaded.config) | {"layer_types": None, "num_hidden_layers": 8}
    kinds = config_to_hf(config_from_hf(content))["layer_types"]
    assert kinds == (["linear_attention"] * 3 + ["full_attention"]) * 2
