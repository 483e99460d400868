import fcntl
import io
import json
import os
import tracemalloc
from functools import partial

import pytest

from scops import load
from scops.formats import load_tokenizer
from scops.generation import Engine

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


def test_a_chat_compiles_at_its_start_and_has_commands(scops, llama, monkeypatch):
    prepared = []
    monkeypatch.setattr(Engine, "prepare", lambda _, rows, **options: prepared.append(rows))
    scops("infer", llama, "--chat", "A", *GREEDY)
    assert not prepared
    typed = "/help\nA\nB\n/undo\n/clera\nB\n/exit\nC\n"
    chat = scops("infer", llama, *GREEDY, "--json", typed=typed)
    _, second, again = chat.rows
    assert prepared == [1] and again["prompt_ids"] == second["prompt_ids"]
    assert "/clear   start over" in chat.err and "/clera is no command" in chat.err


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
        (("--prompt", "a", "--out", "out.jsonl"), "--out is for"),
        (("--prompt", "a", "--logprobs", 1), "add --json"),
        (("--prompt", "a", "--logprobs", 21, "--json"), "logprobs=21"),
        (("--prompt", "a", "--json-schema", "absent.json"), "absent.json"),
        (("--chat", "a", "--tool-choice", "tide"), "not among the tools"),
        (("--prompt", "a", "--adapter", ""), "--adapter is empty"),
        (("--prompt", "a", "--quantize", ""), "--quantize is empty"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(scops, llama, options, message):
    status, out, err = scops("infer", llama, *options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_row_of_a_table_sets_its_own_options_and_comes_back(scops, llama, tmp_path):
    (path := tmp_path / "prompts.csv").write_text(
        "id,prompt,Max Tokens,temperature,seed,json_schema\n"
        "a,The ferry,,0,,\nb,The ferry,3,,77,\n"
        'c,The ferry,,,5,"{""enum"": [1, 2]}"\n'
    )
    greedy, short, shaped = scops("infer", llama, "--prompts", path, *SAMPLED, "--json").rows
    [alone] = scops("infer", llama, "--prompt", "The ferry", *GREEDY, "--json").rows
    assert (greedy["ids"], greedy["row"]["id"]) == (alone["ids"], "a")
    assert (len(short["ids"]), short["seed"], short["row"]["max_tokens"]) == (3, 77, "3")
    assert shaped["text"].strip() in ("1", "2")

    path.write_text("prompt,top_p\nOne,1\nTwo,high\n")
    status, out, err = scops("infer", llama, "--prompts", path)
    assert (status, out) == (2, "") and "prompts.csv:3 (prompt 2): top_p='high'" in err


def test_the_flags_for_penalties_schemas_and_logprobs_reach_the_reply(scops, llama, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "string", "minLength": 20}')
    options = {"repetition_penalty": 1.5, "presence_penalty": -2, "frequency_penalty": -1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--json-schema", schema, "--logprobs", 2, "--json"]
    [row] = scops("infer", llama, "--prompt", "The ferry", *GREEDY, *flags).rows
    options |= {"json_schema": json.loads(schema.read_text()), "logprobs": 2, "max_tokens": 9}
    [expected] = load(llama, dtype="float32").complete(["The ferry"], **options)
    assert row["ids"] == expected.ids and row["text"].lstrip().startswith('"')
    assert [len(token["top"]) for token in row["logprobs"]] == [2] * 9


@pytest.fixture
def job(scops, llama, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("One\nTwo\nThree\nFour\n")
    out = tmp_path / "new" / "out.jsonl"
    return out, partial(scops, "infer", llama, "--prompts", prompts, "--out", out, *SAMPLED)


def test_a_job_goes_on_from_wherever_it_was_cut(job):
    def results():
        return [(row["row"], row["ids"]) for row in map(json.loads, out.read_text().splitlines())]

    out, run = job
    assert run("--seed", 3)[:2] == (0, "")
    whole, expected = out.read_bytes(), results()
    assert [row for row, _ in expected] == ["One", "Two", "Three", "Four"]
    second = whole.index(b"\n") + 1
    for size in 5, second, second + 40, len(whole) - 1, len(whole):
        out.write_bytes(whole[:size])
        assert run("--seed", 3, "--batch-size", 2).status == 0
        assert results() == expected
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_a_job_never_adds_to_a_file_that_is_not_its_own(job, tmp_path):
    out, run = job
    assert run().status == 0
    whole = out.read_bytes()
    assert "has 4 of the 4 results" in run().err  # though it drew another seed
    assert "out.jsonl:1 answers another prompt" in run("--top-k", 3).err
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job is writing" in run().err
    for edited in "One\nTwo\n3\nFour\n", "One\nTwo\n":
        (tmp_path / "prompts.txt").write_text(edited)
        assert "out.jsonl:3 answers another prompt" in run().err
    assert out.read_bytes() == whole
    out.write_text("My notes")
    assert run().status == 2 and out.read_text() == "My notes"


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
