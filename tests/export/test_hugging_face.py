"""Exported folders, against transformers."""

import dataclasses
import json

import pytest

from model import RopeScaling
from scops.errors import UserError
from scops.export import export_model
from scops.formats import load_model

TEXT = "Is 1234 prime?\n\n1."


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3.5"])
def test_transformers_gives_our_logits_and_ids(
    family, tiny, open_folder, assert_same_logits, transformers, tmp_path
):
    model = dataclasses.replace(tiny(family), origin=None)  # so that its config is written anew
    export_model(model, tmp_path)
    theirs = open_folder(tmp_path)
    assert_same_logits(model, theirs)
    assert tuple(theirs.generation_config.eos_token_id) == model.tokenizer.stop_ids

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode(TEXT) == model.tokenizer.encode(TEXT)
    chat = [{"role": "user", "content": TEXT}]
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert rendered == model.tokenizer.render_chat(chat, add_generation_prompt=True)


def test_a_tuned_llama_3_gguf_becomes_a_folder(
    tiny, tiny_model, adapted, open_folder, assert_same_logits, transformers, tmp_path
):
    model = adapted(tiny("llama-Q4_K_M.gguf"))
    export_model(model, tmp_path, quantize="f32")
    assert_same_logits(model, open_folder(tmp_path))
    ours = json.loads((tmp_path / "config.json").read_text())
    first = json.loads((tiny_model("llama") / "config.json").read_text())
    assert ours["rope_parameters"] == first["rope_parameters"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode(TEXT) == model.tokenizer.encode(TEXT)


def test_a_rope_table_that_has_no_name_is_refused(tiny, tmp_path):
    config = dataclasses.replace(
        tiny("llama").config, rope_scaling=RopeScaling("divisors", divisors=(1.0, 3.0) * 16)
    )
    export_model(dataclasses.replace(tiny("llama"), config=config), tmp_path / "model.gguf")
    with pytest.raises(UserError, match="table of RoPE frequencies"):
        export_model(load_model(tmp_path / "model.gguf"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]
