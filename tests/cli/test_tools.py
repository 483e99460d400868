"""Tools and thinking reach the chat template, from flags, from rows and from Python."""

import json
import shutil

import pytest

from scops import load

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is true %}<think>\n{% endif %}{% endif %}"
)
ASKED = [{"role": "user", "content": "Tide?"}]
TIDE, MOON = ([{"type": "function", "function": {"name": name}}] for name in ("tide", "moon"))
QUICK = "--max-tokens", 1, "--temperature", 0, "--dtype", "float32", "--json"


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("tools") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tools.json").write_text(json.dumps(TIDE), encoding="utf-16")
    return folder


@pytest.fixture(scope="module")
def expected_ids(folder, transformers):
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "tokenize": False}
    return lambda **given: oracle.encode(oracle.apply_chat_template(ASKED, **options, **given))


def test_flags_apply_to_the_rows_that_lack_their_own(scops, folder, expected_ids, tmp_path):
    own = {"tools": MOON, "chat_template_kwargs": {"enable_thinking": False}}
    rows = [{"messages": ASKED}, {"messages": ASKED, **own}]
    (path := tmp_path / "prompts.json").write_text(json.dumps(rows))
    flags = "--tools", folder / "tools.json", "--thinking", "--batch-size", 1
    first, second = scops("infer", folder, "--prompts", path, *flags, *QUICK).rows
    assert first["prompt_ids"] == expected_ids(tools=TIDE, enable_thinking=True)
    assert second["prompt_ids"] == expected_ids(tools=MOON, enable_thinking=False)
    assert (first["content"], first["reasoning_content"]) == ("", first["text"].strip())
    assert (second["content"], second["tool_calls"]) == (second["text"], [])


def test_python_takes_them_too(folder, expected_ids):
    model = load(folder, dtype="float32")
    for options in {"thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}:
        [reply] = model.complete([ASKED], max_tokens=1, tools=TIDE, **options)
        assert reply.prompt_ids == expected_ids(tools=TIDE, enable_thinking=True)


def test_eval_scores_with_the_flags_tools_as_with_a_rows_own(scops, folder, tmp_path):
    def nll(row, *flags):
        messages = [*ASKED, {"role": "assistant", "content": "At six."}]
        (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, **row}))
        return scops("eval", folder, tmp_path / "rows.jsonl", *flags, "--json").rows[0]["nll"]

    assert nll({}, "--tools", folder / "tools.json") == nll({"tools": TIDE}) != nll({})


@pytest.mark.parametrize(
    ("tools", "asked", "message"),
    [
        ("[]", "--chat", "holds no tools"),
        ("[{", "--chat", "tools.json"),
        ('[{"description": "a"}]', "--chat", "must have a `name`"),
        (json.dumps(TIDE), "--prompt", "--tools needs a conversation"),
        (json.dumps(TIDE), "--chat", "would leave out `tools`"),
    ],
)
def test_tools_are_never_dropped_in_silence(scops, llama, tmp_path, tools, asked, message):
    (tmp_path / "tools.json").write_text(tools)
    status, out, err = scops("infer", llama, asked, "a", "--tools", tmp_path / "tools.json")
    assert (status, out) == (2, "")
    assert message in err
