import json

import pytest

from scops.data.files import DataFile
from scops.data.problems import read_problems
from scops.data.prompts import read_prompt_rows
from scops.data.shapes import RowShapes
from scops.errors import UserError
from scops.generation.rollouts import ask

QUESTION = {"role": "user", "content": "Why?"}


def read(folder, text, name="prompts.txt", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return [getattr(row, "messages", row) for *_, row in read_prompt_rows(folder / name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_lines_read_alike_however_they_were_saved(tmp_path, encoding, end):
    lines = ["[INST] café ", "{x}\u2028y", "[INST] café "]
    assert read(tmp_path, (end * 2).join(lines) + end, encoding=encoding) == lines


@pytest.mark.parametrize("layout", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
def test_json_rows_are_texts_or_conversations(tmp_path, layout):
    rows = [
        {"Prompt": "a\nb", "id": 1},
        "c",
        {"text": 7},
        {"messages": [QUESTION]},
        {"question": "Why?", "answer": "So."},
    ]
    assert read(tmp_path, layout(rows)) == ["a\nb", "c", "7", [QUESTION], [QUESTION]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "holds no prompts"),
        ('"a"\n{"promt": "b"}', "p.jsonl:2: expected a .prompt"),
        ('"a"\n\n{"prompt": ', "p.jsonl:3: not valid JSON"),
        ('{"messages": []}', "p.jsonl:1: the conversation has no message"),
        ("7", "p.jsonl:1: a row must be"),
    ],
)
def test_a_broken_row_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text, "p.jsonl")


@pytest.mark.parametrize(
    ("row", "contents"),
    [
        ('{"prompt": "Who?", "System": "Be brief."}', ["Be brief.", "Who?"]),
        ('{"prompt": "Who?", "context": "Owls."}', ["Who?\n\nOwls."]),
        ('{"question": "Who?"}', ["Who?"]),
        ('{"prompt": [{"role": "user", "content": "Who?"}]}', ["Who?"]),
    ],
)
def test_a_row_without_its_reply_loses_no_field(row, contents, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(row)
    [(*_, read)] = read_prompt_rows(path)
    assert [message["content"] for message in read.messages] == contents


TABLE = [["id", "question", "max_tokens"], ["1", "Why?", ""], ["2", '"Who, then?"', "3"]]


@pytest.mark.parametrize(("name", "delimiter"), [("p.csv", ";"), ("p.txt", "\t"), ("pipe", ",")])
def test_a_table_gives_each_row_back_whole(tmp_path, name, delimiter):
    (path := tmp_path / name).write_text("\n".join(map(delimiter.join, TABLE)))
    first, second = read_prompt_rows(path)
    assert first.prompt.messages == [QUESTION]
    assert second.row == {"id": "2", "question": "Who, then?", "max_tokens": "3"}
    assert second.place == f"{path}:3 (prompt 2)"


def test_parquet_keeps_the_columns_that_are_no_part_of_the_prompt(tmp_path):
    import pyarrow.parquet

    rows = [{"id": 7, "prompt": "Once", "tags": ["a"]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "p.parquet")
    assert [(row, prompt) for _, row, prompt in read_prompt_rows(path)] == [(rows[0], "Once")]


def test_lines_are_not_taken_for_a_table(tmp_path, caplog):
    lines = ["Answer this, question", "prompt"]
    assert read(tmp_path, "\n".join(lines)) == lines
    assert read(tmp_path, "Owls\nBats", "p.csv") == ["Owls", "Bats"]
    assert caplog.text.count("not read as a table") == 1


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16"])
def test_problems_name_a_file_whose_encoding_is_a_guess(tmp_path, caplog, encoding):
    question = "Какая птица охотится ночью, и почему её так трудно услышать?"
    path = tmp_path / "problems.csv"
    path.write_text("question,answer\n" + f'"{question}",1\n' * 5, encoding)
    problems = read_problems([DataFile(path)])
    assert problems[0].prompt.messages == [{"role": "user", "content": question}]
    assert ("problems.csv is not Unicode" in caplog.text) == (encoding == "cp1251")


@pytest.mark.parametrize("column", ["prompt", "instruction"])
def test_an_empty_list_is_material_for_a_prompt(tmp_path, column):
    row = {column: "Sort this list.", "input": "[]"}
    expected = [{"role": "user", "content": "Sort this list.\n\n[]"}]
    assert read(tmp_path, json.dumps(row), "p.jsonl") == [expected]
    assert read_problems([DataFile(tmp_path / "p.jsonl")])[0].prompt.messages == expected
    assert RowShapes({}).interpret(row | {"output": "[]"}).messages[:1] == expected


def test_a_problem_whose_cell_lists_no_messages_is_refused_with_its_place(tmp_path, tokenizer):
    path = tmp_path / "problems.csv"
    path.write_text("messages,answer\n[ ],1\n")
    with pytest.raises(UserError, match=r"problems\.csv:2: the conversation has no message"):
        ask(read_problems([DataFile(path)]), tokenizer)


def test_a_named_prompt_is_asked_without_other_columns(tmp_path):
    path = tmp_path / "problems.jsonl"
    path.write_text(json.dumps({"q": "Why?", "context": "Because.", "answer": "1"}))
    (problem,) = read_problems([DataFile(path)], {"prompt": "q"})
    assert (problem.prompt.messages, problem.columns["context"]) == ([QUESTION], "Because.")
