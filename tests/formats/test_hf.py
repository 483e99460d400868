import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file, save_file

from model import ModelConfig, RopeScaling, Transformer
from model.config import ARCHITECTURES
from model.rope import Rotation
from scops.errors import UserError
from scops.formats import load_model, resolve_dtype
from scops.formats.hf.config import config_from_hf, config_to_hf
from scops.formats.parameters import parameter_shapes

SMALL = ModelConfig(
    vocab_size=11, width=24, layers=2, heads=4, kv_heads=2, head_dim=16, ffn_width=40
)
EMBEDDING = "model.embed_tokens.weight"


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: value for name, value in (tensors | change(tensors)).items() if value is not None},
        folder / "model.safetensors",
    )
    return folder


@pytest.fixture
def sharded(edited_folder):
    folder = edited_folder()
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {
        name: f"model-0000{index % 3 + 1}-of-00003.safetensors"
        for index, name in enumerate(tensors)
    }
    for shard in set(weight_map.values()):
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_table_of_shapes_is_the_models(architecture):
    config = dataclasses.replace(
        SMALL, architecture=architecture, tied_embeddings="qwen" in architecture
    )
    params = jax.eval_shape(Transformer(config).initial_variables, jax.random.key(0))["params"]
    assert dict(parameter_shapes(config)) == {
        path: leaf.shape for path, leaf in flatten_dict(params).items()
    }


@pytest.mark.parametrize(
    ("dtype", "matrices"),
    [(None, "bfloat16"), (jnp.float16, "float16"), (resolve_dtype("FP32"), "float32")],
)
def test_matrices_take_the_dtype_and_vectors_are_float32(shared, dtype, matrices):
    leaves = jax.tree.leaves(load_model(shared / "models/qwen2", dtype=dtype).params)
    assert {(leaf.ndim, leaf.dtype.name) for leaf in leaves} == {(1, "float32"), (2, matrices)}


def test_an_unknown_dtype_lists_the_known():
    with pytest.raises(UserError, match=r"int4.*bfloat16"):
        resolve_dtype("int4")


def test_shards_load_as_the_whole(shared, sharded):
    whole, pieced = load_model(shared / "models/llama"), load_model(sharded)
    jax.tree.map(np.testing.assert_array_equal, pieced.params, whole.params)
    assert pieced.fingerprint == whole.fingerprint


def test_a_missing_shard_is_named(sharded):
    (sharded / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(UserError, match="lacks the shard model-00002-of-00003"):
        load_model(sharded)


@pytest.mark.parametrize(
    "name",
    ["../outside.safetensors", "a/../../outside.safetensors", "{parent}/outside.safetensors"],
)
def test_a_shard_cannot_be_outside_the_folder(edited_folder, name):
    folder = edited_folder()
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {EMBEDDING: name.format(parent=folder.parent)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="points outside the model's folder"):
        load_model(folder)


def test_pickled_weights_are_never_read(edited_folder):
    folder = edited_folder()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickles"):
        load_model(folder)


def test_the_fingerprint_sees_one_weight_and_not_the_dtype(edited_folder):
    folder = edited_folder()
    before = load_model(folder)
    embedding = np.array(before.params["embed_tokens"]["weight"])
    assert load_model(folder, dtype=jnp.float32).fingerprint == before.fingerprint
    changed = embedding.copy()
    changed[300, 7] += 1
    assert (
        load_model(edit_weights(folder, lambda _: {EMBEDDING: changed})).fingerprint
        != before.fingerprint
    )


def test_the_tie_flag_stays_true_to_the_weights(edited_folder, caplog):
    twice = edit_weights(
        edited_folder("qwen2"), lambda tensors: {"lm_head.weight": tensors[EMBEDDING].copy()}
    )
    assert load_model(twice).config.tied_embeddings
    loaded = load_model(edited_folder("llama", tie_word_embeddings=True))
    assert not loaded.config.tied_embeddings
    assert "lm_head" in loaded.params
    assert "the stored head differs" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "gemma2"}, "'gemma2' is not supported"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2}},
            "'dynamic' is not supported",
        ),
        (
            "llama",
            {"model_type": "mistral", "sliding_window": 512},
            "sliding window (of 512 tokens)",
        ),
        (
            "qwen2",
            {
                "use_sliding_window": True,
                "sliding_window": 64,
                "layer_types": ["sliding_attention"] * 2,
            },
            "sliding window",
        ),
        ("llama", {"attention_bias": True}, "attention_bias is not supported"),
        ("llama", {"hidden_act": "gelu"}, "'gelu' is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized by awq"),
        ("llama", {"hidden_size": "256"}, "hidden_size should be a whole number"),
        ("llama", {"vocab_size": None}, "vocab_size is missing"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps should be a number"),
        ("llama", {"num_key_value_heads": 3}, "multiple of kv_heads"),
        ("llama", {"num_hidden_layers": 10**9}, "lacks the tensor model.layers.2."),
        ("llama", {"num_hidden_layers": 1}, "no use for: model.layers.1."),
        (
            "llama",
            {"intermediate_size": 10**9},
            "has the shape (256, 256), but its config calls for (1000000000, 256)",
        ),
        ("qwen2", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("qwen2", {"model_type": "llama"}, "no use for: model.layers.0.self_attn.k_proj.bias"),
    ],
)
def test_another_model_is_refused_by_name(edited_folder, name, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_model(edited_folder(name, **changes))


def test_a_window_that_is_off_or_out_of_reach_is_no_obstacle(edited_folder):
    assert (
        load_model(edited_folder("qwen2", sliding_window=64, layer_types=None)).config.max_length
        == 2048
    )
    assert (
        load_model(edited_folder(model_type="mistral", sliding_window=2048)).config.architecture
        == "mistral"
    )


def test_a_tokenizer_must_fit_the_embedding(edited_folder):
    folder = edit_weights(
        edited_folder("qwen2", vocab_size=500),
        lambda tensors: {EMBEDDING: tensors[EMBEDDING][:500]},
    )
    with pytest.raises(UserError, match="512 tokens, but its embedding only 500 rows"):
        load_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(edited_folder, encoding):
    folder = edited_folder()
    expected = load_model(folder).config
    content = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(content, encoding=encoding, newline="\r\n")
    assert load_model(folder).config == expected


@pytest.mark.parametrize(
    ("architecture", "scaling"),
    [
        ("llama", RopeScaling("llama3", 8.0, 64, high_freq_factor=2.0)),
        ("mistral", None),
        ("qwen2", RopeScaling("linear", 2.0)),
        ("qwen3", RopeScaling("yarn", 4.0, 512, beta_fast=8.0, attention_factor=1.25)),
    ],
)
def test_a_written_config_means_the_same_in_both_spellings(
    transformers, tmp_path, architecture, scaling
):
    config = dataclasses.replace(
        SMALL, architecture=architecture, rope_scaling=scaling, rope_theta=5e4
    )
    rotation = Rotation.at(np.arange(9)[None], config)
    for left_out in [], ["rope_parameters"], ["rope_theta", "rope_scaling"]:
        content = {key: value for key, value in config_to_hf(config).items() if key not in left_out}
        assert config_from_hf(content) == config
        (tmp_path / "config.json").write_text(json.dumps(content))
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
        assert [type(theirs).__name__] == content["architectures"]
        rope = theirs.model.rotary_emb
        np.testing.assert_allclose(
            rotation.sin[0, 8],
            np.sin(8 * rope.inv_freq.numpy()) * rope.attention_scaling,
            atol=1e-5,
        )
