"""Sliding windows, as a folder states them, against transformers past the window."""

import dataclasses
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from model import KVCache
from scops.formats import load_model
from scops.formats.gguf.config import config_to_gguf
from scops.formats.hf.config import config_from_hf, config_to_hf
from scops.formats.hf.layout import hf_name
from scops.formats.load import open_model

IDS = np.random.default_rng(0).integers(512, size=(1, 48), dtype=np.int32)
ON = {"use_sliding_window": True, "sliding_window": 16}
LAST_LAYER = ON | {"layer_types": None, "max_window_layers": 1}
FIRST_LAYER = ON | {"layer_types": ["sliding_attention", "full_attention"]}


def windows(config):
    return [config.mixer(layer).window for layer in range(config.layers)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {}),
        pytest.param("qwen2", LAST_LAYER, marks=pytest.mark.slow),
        pytest.param("qwen3", FIRST_LAYER, marks=pytest.mark.slow),
    ],
)
def test_logits_gradients_and_decoding_are_those_of_transformers(
    edited_folder, logits, torch, transformers, name, changes
):
    folder = edited_folder(name, **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    result = theirs(torch.tensor(IDS).long(), labels=torch.tensor(IDS).long())
    result.loss.backward()
    expected = result.logits[0].detach().numpy()
    loaded = load_model(folder, dtype=jnp.float32)
    apply = loaded.transformer().apply
    assert 16 in windows(loaded.config)
    np.testing.assert_allclose(logits(loaded, IDS[0]), expected, atol=5e-4)

    def mean_loss(params):
        mask = np.ones_like(IDS[:, 1:], bool)
        return apply({"params": params}, IDS[:, :-1], IDS[:, 1:], mask, method="loss") / mask.size

    for path, gradient in flatten_dict(jax.jit(jax.grad(mean_loss))(loaded.params)).items():
        np.testing.assert_allclose(gradient, theirs.get_parameter(hf_name(path)).grad, atol=2e-5)

    # One prompt is shorter than the window, and one longer.
    lengths = np.int32([5, 21])
    prefill, decode = (jax.jit(partial(apply, method=name)) for name in ("prefill", "decode"))
    cache = KVCache.empty(loaded.config, 2, 64, jnp.float32)
    step, cache = prefill(loaded.variables, np.repeat(IDS[:, :32], 2, axis=0), lengths, cache)
    for offset in range(26):
        np.testing.assert_allclose(step, expected[lengths + offset - 1], atol=5e-4)
        step, cache = decode(loaded.variables, IDS[0, lengths + offset], cache)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("mistral", {}, [16, 16]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"layer_types": FIRST_LAYER["layer_types"]}, [16, None]),
        ("llama", {"sliding_window": 16}, [None, None]),
        ("qwen2", LAST_LAYER, [None, 16]),
        ("qwen2", LAST_LAYER | {"use_sliding_window": False}, [None, None]),
        ("qwen2", LAST_LAYER | {"max_window_layers": 2}, [None, None]),
        ("qwen3", FIRST_LAYER, [16, None]),
    ],
)
def test_each_layers_window_is_read_and_written(
    tiny_model, transformers, tmp_path, name, changes, expected
):
    config = config_from_hf(json.loads((tiny_model(name) / "config.json").read_text()) | changes)
    assert windows(config) == expected
    (tmp_path / "config.json").write_text(json.dumps(config_to_hf(config)))
    written = transformers.AutoConfig.from_pretrained(tmp_path)
    window = getattr(written, "sliding_window", None)
    kinds = getattr(written, "layer_types", None) or ["sliding_attention"] * 2
    assert [window if kind == "sliding_attention" else None for kind in kinds] == expected


def test_a_llama_with_a_window_is_written_as_a_mistral_and_a_gguf_loses_it_aloud(
    tiny_model, caplog
):
    config = dataclasses.replace(open_model(tiny_model("llama")).config, sliding_window=16)
    read = config_from_hf(config_to_hf(config))
    assert read == dataclasses.replace(config, architecture="mistral")
    assert not any("window" in key for key in config_to_gguf(config))
    assert "past 16 tokens its results will differ" in caplog.text
