"""Real chat templates, against transformers, and the reference cases of ../shared."""

import dataclasses
import json
from pathlib import Path

import pytest

from scops.data import open_evaluation
from scops.data.prompts import read_prompt
from scops.errors import UserError
from scops.text import Tokenizer
from scops.text.conversation import read_conversation
from tests.data.chat_examples import conversation, examples, replies

ENDS = {
    "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
    "gemma3": "<end_of_turn>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_nothink": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen3_6": "<|im_end|>",
    "qwen3_instruct_2507": "<|im_end|>",
}
THINKERS = {"qwen3", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6"}
DATE = {"date_string": "26 Jul 2024"}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]


def calling(*ports, content=""):
    functions = [{"name": "tide", "arguments": {"port": port, "days": [1, 2]}} for port in ports]
    calls = [{"type": "function", "function": function} for function in functions]
    results = [{"role": "tool", "content": f"06:40 at {port}"} for port in ports]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


def with_tools(*turns):
    question, answer = conversation("When is high tide?", "At 06:40.")["messages"]
    return {"messages": [question, *turns, answer], "tools": TOOLS}


def reasoned(row):
    for number, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            message["reasoning_content"] = f"Thought {number}."
    return row


ROWS = {
    "plain": conversation("Who hoots?", "The owl.", system="Be brief."),
    "turns": conversation("Who hoots?", "The owl.", "When?", "At night.", "Où?", "Au bois."),
    "many turns": conversation(*(f"Turn {number}." for number in range(40))),
    "thinking": reasoned(conversation("Is 91 prime?", "No.", "And 97?", "Yes.")),
    "tools": with_tools(*calling("Élan"), *calling("Elmhaven")),
    "parallel calls": with_tools(*calling("Élan", "Elmhaven")),
    "text and a call": with_tools(*calling("Élan", content="Let me look.")),
    "thinking and tools": reasoned(with_tools(*calling("Élan"))),
}


def dated(name):
    return DATE if name.startswith("llama") else {}


def refusal(name, kind):
    """What a template cannot express."""
    if "thinking" in kind and name not in THINKERS:
        return "`reasoning_content`"
    if "tools" in ROWS[kind] and name in ("gemma3", "deepseekv3"):
        return "`tool_calls`|`tools`"
    if name.startswith("llama"):
        return {"parallel calls": "single tool-calls", "text and a call": "`content`"}.get(kind)
    return None


@pytest.fixture
def real(shared):
    def make(name):
        tokenizer = Tokenizer.load(shared / "models/llama")
        tokenizer.backend.add_special_tokens([ENDS[name]])
        tokenizer.backend.add_tokens(["<think>", "</think>"])
        source = (shared / "templates" / f"{name}.jinja").read_text()
        end = tokenizer.backend.token_to_id(ENDS[name])
        return Tokenizer(tokenizer.backend, source, tokenizer.bos_id, end)

    return make


@pytest.fixture
def oracle(transformers):
    def render(tokenizer, messages, **options):
        theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend, bos_token=tokenizer.decode([tokenizer.bos_id])
        )
        text = theirs.apply_chat_template(
            messages, chat_template=tokenizer.chat_template, tokenize=False, **DATE | options
        )
        ids = theirs.encode(text, add_special_tokens=False)
        return ids if ids[0] == tokenizer.bos_id else [tokenizer.bos_id, *ids]

    return render


def test_no_template_is_missed(shared):
    assert {path.stem for path in (shared / "templates").glob("*.jinja")} == ENDS.keys()


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("name", ENDS)
def test_targets_follow_the_prompt_of_generation(write, load, real, oracle, name, kind):
    tokenizer, row = real(name), ROWS[kind]
    path = write("a.jsonl", [row])
    if problem := refusal(name, kind):
        with pytest.raises(UserError, match=rf"a\.jsonl:1: .*({problem})"):
            load(path, tokenizer, 2048)
        return
    dataset = load(path, tokenizer, 2048)
    trained = tokenizer.for_chat(dataset.template_kwargs)
    options = {"tools": row.get("tools"), "enable_thinking": "thinking" in kind}
    expected = []
    for index, message in enumerate(messages := row["messages"]):
        if message["role"] != "assistant":
            continue
        asked = read_conversation(row | {"messages": messages[:index]}, template_kwargs=dated(name))
        prompt = trained.encode_prompt(asked)
        theirs = oracle(tokenizer, messages[:index], add_generation_prompt=True, **options)
        if name == "deepseekv3":  # Its prompt opens a think block that its turns never have.
            assert tokenizer.decode(prompt) == tokenizer.decode(theirs) + "\n</think>\n\n"
            expected.append((prompt, message["content"] + ENDS[name]))
            continue
        whole = oracle(tokenizer, messages[: index + 1], **options)
        assert prompt == theirs == whole[: len(prompt)]
        expected.append((prompt, tokenizer.decode(whole[len(prompt) :]).removesuffix("\n")))
    assert sorted(replies(dataset, tokenizer)) == sorted(expected)


@pytest.mark.parametrize("name", ENDS)
def test_a_last_reply_is_continued_as_transformers_does(real, oracle, name):
    tokenizer = real(name)
    for start in '{"owls": [', "They are ":
        messages = conversation("List two owls.", start)["messages"]
        ids = tokenizer.encode_prompt(read_conversation(messages, template_kwargs=dated(name)))
        assert ids == oracle(tokenizer, messages, continue_final_message=True)


def test_deepseek_gets_arguments_as_text_and_no_think_tag_after_a_result(write, load, real, oracle):
    tokenizer, messages = real("deepseekv3"), with_tools(*calling("Élan"))["messages"]
    (_, call), (context, answer) = replies(
        load(write("a.jsonl", [messages]), tokenizer, 2048), tokenizer
    )
    function = messages[1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    whole = tokenizer.decode(oracle(tokenizer, messages))
    assert tokenizer.decode(context) + answer == whole
    assert answer == "At 06:40." + ENDS["deepseekv3"]
    assert call in whole and function["arguments"] in call


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "qwen3_6"])
def test_an_object_as_a_result_is_written_as_json(real, name):
    messages = with_tools(*calling("Élan"))["messages"][:-1]
    messages[-1]["content"] = {"high": "06:40", "safe": True}
    assert '{"high": "06:40", "safe": true}' in real(name).render_prompt(read_prompt(messages))


@pytest.mark.parametrize("name", sorted(THINKERS))
def test_a_run_is_asked_as_it_was_trained_here_and_after_export(
    write, load, real, oracle, tmp_path, name
):
    tokenizer = real(name)
    for kind, ending in ("plain", "</think>\n\n"), ("thinking", ("assistant\n", "<think>\n")):
        dataset = load(write("a.jsonl", [ROWS[kind]]), tokenizer, 2048)
        tokenizer.for_chat(dataset.template_kwargs).save(tmp_path / kind)
        trained = Tokenizer.load(tmp_path / kind)
        question = read_conversation(conversation("Who?"))
        assert trained.fingerprint == tokenizer.fingerprint
        assert trained.render_prompt(question).endswith(ending)
        for kwargs in {}, {"enable_thinking": True}, {"enable_thinking": False}:
            ids = trained.encode_prompt(dataclasses.replace(question, template_kwargs=kwargs))
            exported = trained.for_export()
            assert ids == oracle(exported, question.messages, add_generation_prompt=True, **kwargs)


def test_a_row_that_asks_for_thinking_learns_the_empty_block(write, load, real):
    tokenizer = real("qwen3")
    row = ROWS["plain"] | {"chat_template_kwargs": {"enable_thinking": True}}
    dataset = load(write("a.jsonl", [row]), tokenizer)
    assert [text for _, text in replies(dataset, tokenizer)] == [
        "<think>\n\n</think>\n\nThe owl.<|im_end|>"
    ]
    assert load(write("b.jsonl", [row, ROWS["plain"]]), tokenizer).template_kwargs == {}


@pytest.fixture
def case(shared):
    """A case's folder, its tokenizer and its expected value."""

    def open_case(name, model="qwen3"):
        folder, tokenizer = shared / "cases" / name, Tokenizer.load(shared / "models" / model)
        if (template := folder / "chat_template.jinja").exists():
            tokenizer = tokenizer.with_template(template.read_text())
        expected = folder / "expected.json"
        return folder, tokenizer, json.loads(expected.read_text()) if expected.exists() else None

    return open_case


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tools_column", "turn_mask_flags", "reasoning_other_names"])
def test_each_spelling_has_the_recorded_loss(shared, case, transformers, torch, name):
    folder, tokenizer, expected = case(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        shared / "models/qwen3", dtype=torch.float32
    )
    for path in sorted(folder.glob("*.jsonl")):
        [(ids, flags)] = examples(open_evaluation(path, tokenizer, seq_len=512))
        labels = [token if flag else -100 for token, flag in zip(ids, flags, strict=True)]
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        assert (sum(flags), loss) == (expected["tokens"], pytest.approx(expected["nll"], abs=1e-4))


@pytest.mark.parametrize("name", ["thinking_off", "template_without_cue"])
def test_a_trained_model_gets_the_prompt_that_it_learned_from(load, case, oracle, name):
    folder, tokenizer, expected = case(name)
    dataset = load(str(folder / "rows.jsonl"), tokenizer)
    context, text = next(replies(dataset, tokenizer))
    trained = tokenizer.for_chat(dataset.template_kwargs)
    question = read_conversation(conversation("Who keeps the lighthouse?"))
    assert context == trained.encode_prompt(question) == (expected or context)
    assert "assistant\n" in tokenizer.decode(context) and text == "Old Marrow keeps it.<|im_end|>"
    exported = dataclasses.replace(trained.for_export(), bos_id=context[0])
    assert oracle(exported, question.messages, add_generation_prompt=True) == context
    assert exported.encode_prompt(question) == context


def test_text_that_spells_bos_and_eos_has_one_of_each(load, stream, case):
    folder, tokenizer, expected = case("text_with_own_bos", "llama")
    assert tokenizer.encode_prompt(expected["prompt"]) == expected["prompt_ids"]
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    ids = stream(load(str(folder / "rows.jsonl"), tokenizer))
    assert tokenizer.decode(ids) == "".join(row["text"] for row in rows)


def test_messages_from_python_have_the_recorded_ids(case):
    folder, tokenizer, expected = case("api_messages")
    for name, messages in json.loads((folder / "prompts.json").read_text()).items():
        assert tokenizer.encode_prompt(read_prompt(messages)) == expected[name]
        assert tokenizer.encode_chat(messages, add_generation_prompt=True) == expected[name]
    late_system = [*conversation("a")["messages"], *conversation("b", system="c")["messages"]]
    with pytest.raises(UserError, match=r"leave out message 2 \(system\)"):
        tokenizer.encode_prompt(read_prompt(late_system))

    folder, tokenizer, expected = case("assistant_prefill")
    messages = json.loads((folder / "prompt.json").read_text())
    assert tokenizer.encode_prompt(read_prompt(messages)) == expected


def test_named_templates_and_sampling_defaults_are_used_and_saved(shared, transformers, tmp_path):
    Tokenizer.load(shared / "models/qwen3").save(tmp_path)
    for name in (
        "named_templates_exported/tokenizer_config.json",
        "sampling_defaults_exported/generation_config.json",
    ):
        (tmp_path / Path(name).name).write_bytes((shared / "cases" / name).read_bytes())
    tokenizer = Tokenizer.load(tmp_path)
    tokenizer.for_export().save(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    messages = conversation("When?")["messages"]
    for tools in None, TOOLS:
        text = tokenizer.render_prompt(read_conversation(messages, tools=tools))
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
        assert text == theirs.apply_chat_template(messages, **options)
        assert ("You may call" in text) == bool(tools)
    expected = json.loads((shared / "cases/sampling_defaults_exported/expected.json").read_text())
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "saved")
    assert {key: getattr(saved, key) for key in expected} == expected
