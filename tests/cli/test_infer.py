import io
import json
import os
import tracemalloc

import pytest

from scops.formats import load_tokenizer

GREEDY = "--temperature", 0, "--max-tokens", 9, "--dtype", "float32"
SAMPLED = "--temperature", 1, "--top-k", 50, "--max-tokens", 9, "--dtype", "float32"


def test_greedy_text_is_that_of_transformers(scops, llama, reference, torch):
    [row] = scops("infer", llama, "--prompt", "The ferry", *GREEDY, "--json").rows
    expected = reference.generate(
        torch.tensor([row["prompt_ids"]]), max_new_tokens=9, do_sample=False
    )
    assert row["prompt_ids"] + row["ids"] == expected[0].tolist()


def test_a_pipe_is_the_prompt_and_stdout_holds_only_the_new_text(scops, llama):
    [row] = scops("infer", llama, "--prompt", "The café", *GREEDY, "--json").rows
    piped = scops("infer", llama, *GREEDY, piped="The café".encode("utf-8-sig"))
    assert piped.out == row["text"] + "\n" == load_tokenizer(llama).decode(row["ids"]) + "\n"
    assert row["finish_reason"] == "length"
    assert "cut off by --max-tokens" in piped.err


def test_text_that_the_locale_lacks_is_escaped(scops, llama, monkeypatch):
    command = "infer", llama, "--prompt", "The", *SAMPLED, "--seed", 1, "--max-tokens", 40
    text = scops(*command).out
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert scops(*command).status == 0
    assert not text.isascii()
    assert stdout.buffer.getvalue() == text.encode("ascii", "backslashreplace")


def test_a_stop_string_cuts_the_text(scops, llama):
    command = "infer", llama, "--prompt", "The", *SAMPLED, "--seed", 1, "--json"
    text = scops(*command).rows[0]["text"]
    stop = next(text[at : at + 2] for at in range(2, len(text)) if text[at : at + 2].isascii())
    [row] = scops(*command, "--stop", "never said", "--stop", stop).rows
    assert (row["text"], row["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_each_prompt_of_a_file_can_be_repeated_alone_from_its_seed(scops, llama, tmp_path):
    rows = [
        {"prompt": "One"},
        {"messages": [{"role": "user", "content": "Two"}]},
        {"prompt": "One"},
    ]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batch = scops("infer", llama, "--prompts", path, "--batch-size", 2, *SAMPLED, "--json").rows
    assert len({row["seed"] for row in batch}) == 3
    for row, given in zip(
        batch, [("--prompt", "One"), ("--chat", "Two"), ("--prompt", "One")], strict=True
    ):
        [alone] = scops("infer", llama, *given, *SAMPLED, "--seed", row["seed"], "--json").rows
        assert (alone["prompt_ids"], alone["ids"], alone["text"]) == (
            row["prompt_ids"],
            row["ids"],
            row["text"],
        )


def test_a_terminal_gets_a_chat_that_remembers_until_cleared(scops, llama):
    chat = scops("infer", llama, "--system", "S", *GREEDY, "--json", typed="A\n\nB\n/clear\nA\n")
    first, second, cleared = chat.rows
    turns = [("system", "S"), ("user", "A"), ("assistant", first["text"]), ("user", "B")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert second["prompt_ids"] == load_tokenizer(llama).encode_chat(
        messages, add_generation_prompt=True
    )
    assert cleared["prompt_ids"] == first["prompt_ids"]


def test_a_chat_forgets_its_oldest_turns_and_outlives_a_line_that_is_too_long(
    scops, llama, tmp_path
):
    for file in llama.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((llama / "config.json").read_text()) | {"max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    chat = scops(
        "infer", tmp_path, *GREEDY, "--json", typed="A\n" + "long " * 99 + "\n" + "B\n" * 4
    )
    assert [len(row["ids"]) for row in chat.rows] == [9] * 5
    assert "fills the model's context of 64" in chat.err
    assert "messages are forgotten" in chat.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "there is no prompt"),
        (("--prompt", "a", "--chat", "b"), "only one of"),
        (("--prompt", "a", "--system", "b"), "--system needs a conversation"),
        (("--prompt", "a", "--top-p", 2), "top-p must be"),
        (("--prompt", "a", "--dtype", "int3"), "unknown dtype"),
        (("--prompt", "a", "--kernels", "fast"), "kernels must be"),
        (("--prompt", "a", "--kernels", "pallas", "--dtype", "float32"), "kernels: pallas needs"),
        (("--prompt", "\udcff"), "--prompt: the text is not valid Unicode"),
        (("--prompts", "absent.txt"), "absent.txt"),
        (("--prompt", "a", "--adapter", ""), "--adapter is empty"),
        (("--prompt", "a", "--quantize", ""), "--quantize is empty"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(scops, llama, options, message):
    status, out, err = scops("infer", llama, *options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(("name", "warns"), [("prompts.CSV", True), ("prompts.txt", False)])
def test_a_table_of_prompts_gets_a_warning(scops, llama, tmp_path, name, warns):
    (path := tmp_path / name).write_text("prompt,response\nWho hoots?,The owl.\n")
    outcome = scops("infer", llama, "--prompts", path, "--max-tokens", 1, "--json")
    assert (len(outcome.rows), "not read as a table" in outcome.err) == (2, warns)


def test_prompts_come_from_a_pipe_and_a_huge_batch_size_costs_nothing(scops, llama):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe:
        pipe.write("One\nTwo\n")
    options = "--batch-size", 999_999_999, "--max-tokens", 1, "--json"
    tracemalloc.start()
    with os.fdopen(reader):
        rows = scops("infer", llama, "--prompts", f"/dev/fd/{reader}", *options).rows
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    encode = load_tokenizer(llama).encode
    assert [row["prompt_ids"] for row in rows] == [encode("One"), encode("Two")]
    assert peak < 2**31  # A tuple of that many places takes 8 GB.


@pytest.mark.slow
def test_smollm2_gives_the_reply_that_transformers_gives(scops, shared, smollm2):
    expected = json.loads((shared / "models" / "smollm2.json").read_text())["default_system"]
    question = expected["messages"][0]["content"]
    [row] = scops("infer", smollm2, "--chat", question, *GREEDY, "--max-tokens", 32, "--json").rows
    assert row["prompt_ids"] == expected["prompt_ids"]
    assert (row["ids"], row["text"]) == (expected["greedy_ids"], expected["greedy_text"])
