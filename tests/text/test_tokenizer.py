import dataclasses
import json
import pickle

import pytest

from scops.errors import UserError
from scops.text import Tokenizer

HELLO = [{"role": "user", "content": "hi"}]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("template_bos", "adds_bos", "count"),
    [("{{ bos_token }}", True, 1), ("{{ bos_token }}", False, 1), ("", True, 1), ("", False, 0)],
)
def test_a_conversation_has_one_bos(byte_tokenizer, template_bos, adds_bos, count):
    tokenizer = byte_tokenizer(template_bos + "{{ messages[0].content }}", adds_bos=adds_bos)
    assert tokenizer.decode(tokenizer.encode_chat(HELLO, add_generation_prompt=True)) == "<s>" * count + "hi"


def test_chatml_stands_in_aloud_and_once(byte_tokenizer, caplog):
    tokenizer = byte_tokenizer(special=["<|im_start|>", "<|im_end|>"])
    for _ in range(2):
        text = tokenizer.render_chat(HELLO, add_generation_prompt=True)
        assert text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert caplog.text.count("using ChatML") == 1
    assert tokenizer.stop_ids == (257, 259)
    assert tokenizer.for_chat().chat_template == tokenizer.template


def test_chatml_ends_a_turn_with_a_token_that_stops(byte_tokenizer):
    tokenizer = byte_tokenizer()
    assert tokenizer.render_chat(HELLO, add_generation_prompt=False) == "<|im_start|>user\nhi</s>\n"


def test_save_and_load_keep_everything(byte_tokenizer, tmp_path):
    tokenizer = byte_tokenizer("{{ messages }}\r\n東京", adds_bos=True, special=["<a>", "<b>"])
    tokenizer = dataclasses.replace(tokenizer, stop_ids=(259, 258), pad_id=258)
    tokenizer.save(tmp_path)
    for copy in Tokenizer.load(tmp_path), pickle.loads(pickle.dumps(tokenizer)):
        assert dataclasses.replace(copy, backend=tokenizer.backend) == tokenizer
        assert (copy.fingerprint, copy.stop_ids, copy.vocab_size) == (tokenizer.fingerprint, (257, 259, 258), 260)


def test_the_fingerprint_tells_tokenizers_apart(byte_tokenizer):
    options = [{}, {"template": "x"}, {"adds_bos": True}, {"special": ["<a>"]}, {"special": ["<b>"]}]
    assert len({byte_tokenizer(**option).fingerprint for option in options}) == len(options)


def test_saved_truncation_and_padding_are_ignored(byte_tokenizer, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.backend.enable_truncation(4)
    tokenizer.backend.enable_padding(length=20)
    tokenizer.save(tmp_path)
    assert len(Tokenizer.load(tmp_path).encode("0123456789")) == 10


def test_each_place_for_a_template_and_a_special_token(byte_tokenizer, tmp_path):
    byte_tokenizer().save(tmp_path)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit(tmp_path / "tokenizer_config.json", chat_template=named, eos_token={"content": "<s>"})
    loaded = Tokenizer.load(tmp_path)
    assert (loaded.chat_template, loaded.eos_id, loaded.stop_ids) == ("plain", 256, (256, 257))
    (tmp_path / "chat_template.jinja").write_text("own file", encoding="utf-8-sig")
    assert Tokenizer.load(tmp_path).chat_template == "own file"


def test_config_json_adds_special_stop_ids_but_not_stale_ones(byte_tokenizer, tmp_path):
    byte_tokenizer(special=["<a>"]).save(tmp_path)
    edit(tmp_path / "tokenizer_config.json", bos_token=None)
    (tmp_path / "config.json").write_text('{"bos_token_id": 256, "eos_token_id": [2, 258.0]}')
    loaded = Tokenizer.load(tmp_path)
    assert (loaded.bos_id, loaded.stop_ids) == (None, (257, 258))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("generation_config.json", {"eos_token_id": [257, 999]}, "eos_token_id 999 is not the id of a token"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "is not the id of a token"),
        ("tokenizer_config.json", {"eos_token": "<gone>"}, "'<gone>' is not in the vocabulary"),
        ("tokenizer_config.json", {"chat_template": 3}, "chat_template should be text"),
        ("tokenizer.json", {"model": {}}, "is not a valid tokenizer"),
    ],
)
def test_inconsistent_files_are_named(byte_tokenizer, tmp_path, name, changes, message):
    byte_tokenizer().save(tmp_path)
    edit(tmp_path / name, **changes)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        Tokenizer.load(tmp_path)


def test_text_that_is_not_unicode_is_a_users_mistake(byte_tokenizer):
    with pytest.raises(UserError, match="character 3"):
        byte_tokenizer().encode("ab\udcff")


def test_smollm2_has_the_recorded_ids(smollm2, shared):
    expected = json.loads((shared / "models/smollm2.json").read_text())
    tokenizer = Tokenizer.load(smollm2)
    for case in expected["prose"], expected["digits"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]
    chat = expected["default_system"]
    assert tokenizer.encode_chat(chat["messages"], add_generation_prompt=True) == chat["prompt_ids"]
    assert tokenizer.stop_ids == (2,)
