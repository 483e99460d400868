"""Folders and PEFT adapters, against transformers and peft."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from model import RopeScaling
from scops.errors import UserError
from scops.export import export_model
from scops.formats import load_model
from scops.formats.adapters import read_adapter

TOKENS = np.random.default_rng(0).integers(500, size=(2, 128))
TEXT = "Is 1234 prime?\n\n1."
CLOSE = {"rtol": 0, "atol": 1e-3}
Q_PROJ = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture
def open_folder(transformers, torch):
    def load(folder):
        loader = transformers.AutoModelForCausalLM.from_pretrained
        model, info = loader(folder, dtype=torch.float32, output_loading_info=True)
        assert not any(info.values())  # Nothing is missing, left over or misshapen.
        return model

    return load


@pytest.fixture
def their_logits(torch):
    return lambda model: model(torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_transformers_gives_our_logits_and_ids(
    family, tiny, logits, open_folder, their_logits, transformers, tmp_path
):
    model, chat = tiny(family), [{"role": "user", "content": TEXT}]
    export_model(model, tmp_path / "out")
    theirs, tokenizer = (
        open_folder(tmp_path / "out"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    np.testing.assert_allclose(their_logits(theirs), logits(model, TOKENS), **CLOSE)
    assert tokenizer.encode(TEXT) == model.tokenizer.encode(TEXT)
    rendered = model.tokenizer.render_chat(chat, add_generation_prompt=True)
    assert (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == rendered
    )
    assert tuple(theirs.generation_config.eos_token_id) == model.tokenizer.stop_ids


def test_a_tuned_llama_3_gguf_becomes_a_folder(
    tiny, adapted, logits, open_folder, their_logits, transformers, shared, tmp_path
):
    model = adapted(tiny("llama-Q4_K_M.gguf"))
    export_model(model, tmp_path / "out", quantize="f32")
    np.testing.assert_allclose(
        their_logits(open_folder(tmp_path / "out")), logits(model, TOKENS), **CLOSE
    )
    ours, first = (
        json.loads((at / "config.json").read_text())
        for at in (tmp_path / "out", shared / "models/llama")
    )
    assert ours["rope_parameters"] == first["rope_parameters"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(
        TEXT
    ) == model.tokenizer.encode(TEXT)


def test_a_rope_table_that_has_no_name_is_refused(tiny, tmp_path):
    config = dataclasses.replace(
        tiny("llama").config, rope_scaling=RopeScaling("divisors", divisors=(1.0, 3.0) * 16)
    )
    export_model(dataclasses.replace(tiny("llama"), config=config), tmp_path / "model.gguf")
    with pytest.raises(UserError, match="table of RoPE frequencies"):
        export_model(load_model(tmp_path / "model.gguf"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_peft_gives_our_logits(family, tiny, adapted, logits, their_logits, peft, torch, tmp_path):
    model = adapted(tiny(family))
    export_model(model, tmp_path / "out", adapter_only=True)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    np.testing.assert_allclose(their_logits(theirs), logits(model, TOKENS), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "layers_to_transform": [1]},
        {"target_modules": r".*\.0\..*(q|down)_proj"},
    ],
)
def test_an_adapter_saved_by_peft_loads(
    options, shared, logits, open_folder, their_logits, peft, torch, tmp_path
):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(open_folder(shared / "models/llama"), config)
    theirs.save_pretrained(tmp_path)
    ours = load_model(shared / "models/llama", adapter=tmp_path)
    np.testing.assert_allclose(logits(ours, TOKENS), their_logits(theirs), **CLOSE)


@pytest.fixture(scope="module")
def sound_adapter(tiny, adapted, tmp_path_factory):
    export_model(
        adapted(tiny("llama"), targets=("q_proj",)),
        out := tmp_path_factory.mktemp("peft"),
        adapter_only=True,
    )
    return out


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "IA3 is not supported"),
        ({"use_dora": True}, {}, "use_dora is not supported"),
        ({"alpha_pattern": {"q_proj": 1}}, {}, "alpha_pattern is not supported"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base model"),
        ({"r": 8}, {}, "has the shape"),
        ({"r": "four"}, {}, "r should be a whole number"),
        ({"target_modules": ["q_proj", "c_attn"]}, {}, "disagree about c_attn"),
        (
            {},
            {"base_model.model.lm_head.lora_A.weight": np.ones((4, 256))},
            "lm_head.lora_A.weight matches none",
        ),
        ({}, {f"{Q_PROJ}.lora_A.weight": None}, "lora_A.weight is missing"),
        (
            {},
            {f"{Q_PROJ}.lora_A.weight": None, f"{Q_PROJ}.lora_B.weight": None},
            "made for another model",
        ),
        ({}, {f"{Q_PROJ}.lora_A.weight": np.full((4, 256), np.nan)}, "holds NaN"),
    ],
)
def test_an_adapter_that_we_would_misread_is_refused(
    settings, tensors, message, sound_adapter, tiny, tmp_path
):
    folder = shutil.copytree(sound_adapter, tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(
        {
            name: values
            for name, values in (load_file(weights) | tensors).items()
            if values is not None
        },
        weights,
    )
    with pytest.raises(UserError, match=message):
        read_adapter(str(folder), tiny("llama").config)


def test_what_is_no_adapter_for_this_model_is_refused(tiny, adapted, shared, tmp_path):
    export_model(adapted(tiny("qwen2")), tmp_path / "qwen2.gguf", adapter_only=True)
    for source, message in {
        tmp_path / "qwen2.gguf": "is for a qwen2 model",
        shared / "models/llama-Q4_K_M.gguf": "holds no LoRA adapter",
        shared / "models/llama": "is not an adapter",
    }.items():
        with pytest.raises(UserError, match=message):
            read_adapter(str(source), tiny("llama").config)
