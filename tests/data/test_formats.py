"""Rows give the same tokens however they are shaped and saved. A broken one is named."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scops.data import rows
from scops.data.files import DataFile
from scops.data.reader import read
from scops.data.shapes import RowShapes
from scops.errors import UserError

PAIRS = [
    ("What is a café, then?", 'A place; it serves "coffee".'),
    ("Two lines", "one\ntwo"),
    ("Price?", "1.50"),
]
QA = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in QA)
GOOD = '{"question": "a", "answer": "b"}\n'
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def table(delimiter=",", header=("question", "answer"), body=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *body])
    return text.getvalue()


def parquet(records):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
    return sink.getvalue()


def values(path, **fields):
    shapes = RowShapes(fields)
    found = [item.value for item in read([DataFile(Path(path))], shapes, "Reading")]
    shapes.remarks.show()
    return found


EXPECTED = [chat(("user", question), ("assistant", answer)) for question, answer in PAIRS]

SHAPES = {
    "messages": lambda q, a: {"messages": chat(("user", q), ("assistant", a))},
    "bare messages": lambda q, a: chat(("user", q), ("assistant", a)),
    "bare, content first": lambda q, a: [
        {"content": q, "role": "user"},
        {"content": a, "role": "assistant"},
    ],
    "parts": lambda q, a: {
        "messages": chat(("user", [{"type": "text", "text": c} for c in q]), ("assistant", a))
    },
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "alpaca": lambda q, a: {
        "instruction": q,
        "input": "",
        "output": a,
        "text": "both, in another template",
    },
    "instruction": lambda q, a: {"instruction": q, "response": a, "system": None},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "completion as messages": lambda q, a: {
        "prompt": chat(("user", q)),
        "completion": chat(("assistant", a)),
    },
    "capitals": lambda q, a: {"Question ": q, "ANSWER": a},
}

SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16be.jsonl": JSONL.encode("utf-16-be"),
    "crlf.jsonl": JSONL.replace("}\n", "}\r\n\r\n  \r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "CAPITALS.JSONL.GZ": gzip.compress(JSONL.encode()),
    "misnamed.txt": JSONL,
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(QA, indent=2),
    "array.jsonl": json.dumps(QA),
    "wrapped.json": json.dumps({"version": 1, "data": QA}),
    "plain.csv": table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "title.CSV": "Questions, March,\n,\n" + table(header=("Question", "Answer")) + ",\n\n",
    "joined.csv": table(body=PAIRS[:1]) + table(body=PAIRS[1:]),
    "excel.csv": table().encode("cp1252"),
    "excel.txt": table("\t").encode("utf-16"),
    "plain.tsv": table("\t"),
    "messages.csv": table(
        header=["messages"], body=[[json.dumps(messages)] for messages in EXPECTED]
    ),
    "plain.parquet": parquet(QA),
    "nested": parquet([{"messages": messages} for messages in EXPECTED]),
}

BROKEN = {
    "syntax.jsonl": (GOOD + '\n{"question": "a", "answer": "b"\n' + GOOD, ":3: not valid JSON"),
    "missing.jsonl": (
        GOOD + '{"question": "a"}\n',
        ":2: expected the fields .* but found question",
    ),
    "null.jsonl": (GOOD + '{"question": "a", "answer": null}\n', ":2: `answer` has no value"),
    "object.jsonl": (GOOD + '{"question": "a", "answer": {"b": 1}}\n', ":2: `answer` must be text"),
    "scalar.jsonl": (GOOD + "7\n", ":2: a row must be an object"),
    "mixed.jsonl": (GOOD + '{"text": "a"}\n', ":2: text and conversations cannot be mixed"),
    "surrogate.jsonl": (
        GOOD + '{"question": "\\ud83d", "answer": "b"}\n',
        ":2: the text is not valid Unicode",
    ),
    "deep.jsonl": (GOOD + "[" * 100_000, ":2: the row is nested too deeply"),
    "role.jsonl": (
        [{"messages": chat(("user", "a"), ("narrator", "b"))}],
        ':1: message 2 has the role "narrator"',
    ),
    "image.jsonl": (
        [{"messages": chat(("user", [{"type": "image"}]))}],
        ":1: .* part of type 'image'",
    ),
    "tools.jsonl": (
        [{"messages": EXPECTED[0], "tools": [{"name": "f"}]}],
        ":1: this chat template would leave out `tools`",
    ),
    "array.json": (f'[\n{GOOD},\n{{"answer": "b"}}]', ":4: expected the fields"),
    "cut.json": (f"[\n{GOOD},", ":3: the array is never closed"),
    "extra.csv": (table() + "a,b,c\n", ":6: 3 cells under a header of 2"),
    "quote.csv": (table() + 'a,"b\nc,d\n', ":6: unexpected end of data"),
    "twice.csv": ("question,answer,answer\na,b,c\n", ":1: two columns are named 'answer'"),
    "unknown.csv": ("id,body,type\n1,a,text\n2,b,text\n", ":1: no header .* found id, body, type"),
    "null.parquet": (
        parquet([*QA, {"question": "a", "answer": None}]),
        ":4: `answer` has no value",
    ),
    "cut.parquet": (parquet(QA)[:-20], " is not a whole Parquet file"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], ": Compressed file ended"),
    "bytes.txt": ("é\n".encode() * 400_000 + b"\xff", ":400001: the text is not valid Unicode"),
    "image.png": (b"\x89PNG" + bytes(100), " is a binary file"),
    "book.xlsx": (b"PK\x03\x04", " is a zip archive or a spreadsheet"),
    "empty.jsonl": ("\n", ""),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_conversation(write, shape):
    path = write("rows.jsonl", [SHAPES[shape](*pair) for pair in PAIRS])
    assert [(value.messages, value.replies) for value in values(path)] == [
        (messages, [1]) for messages in EXPECTED
    ]


@pytest.mark.parametrize("name", SAVED)
def test_the_way_a_file_was_saved_changes_nothing(write, load, name):
    path = write(name, SAVED[name])
    assert [value.messages for value in values(path)] == EXPECTED
    assert load(path).fingerprint == load(write("clean.jsonl", QA)).fingerprint


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(write, load, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=re.escape(name) + message):
        load(write(name, content))


def test_system_and_context_join_the_conversation(write):
    path = write(
        "rows.jsonl",
        [{"system": "Be brief.", "instruction": "Translate.", "input": "owl", "output": True}],
    )
    assert values(path)[0].messages == chat(
        ("system", "Be brief."), ("user", "Translate.\n\nowl"), ("assistant", "true")
    )


def test_fields_name_the_columns(write):
    path = write("rows.csv", "Frage,Antwort,text\na,b,c\n")
    assert values(path, prompt="Frage", response="Antwort")[0].messages == chat(
        ("user", "a"), ("assistant", "b")
    )
    assert values(path, text="frage")[0].text == "a"
    with pytest.raises(UserError, match="no field `sytem`"):
        values(path, prompt="Frage", response="Antwort", system="sytem")
    with pytest.raises(UserError, match="no key 'reply'"):
        values(path, reply="Antwort")
    with pytest.raises(UserError, match="one shape"):
        values(path, text="text", prompt="Frage")


def test_only_weighted_replies_to_a_prompt_are_learned(write):
    messages = chat(*[("assistant", "Hello"), ("user", "a")] * 3, ("assistant", "b"))
    messages[2]["weight"] = 0
    completion = {"prompt": messages[1:-1], "completion": messages[-1:]}
    path = write(
        "rows.jsonl", [{"messages": messages}, completion, {"question": " ", "answer": "b"}]
    )
    assert [value.replies for value in values(path)] == [[4, 6], [5], []]


def calling(calls):
    return {
        "messages": [
            *chat(("user", "a")),
            {"role": "assistant", "content": None, "tool_calls": calls},
        ]
    }


def call(arguments):
    return [{"type": "function", "function": {"name": "f", "arguments": arguments}}]


def test_tool_calls_reach_the_template_as_objects_however_they_were_saved(write):
    """OpenAI's arguments are JSON in a string. Parquet gives each call those of all the others."""
    arguments = [{"city": "Zürich"}, {"days": [{"from": 1}, {"to": 2}]}, {}]
    for path in (
        write("objects.jsonl", [calling(call(each)) for each in arguments]),
        write(
            "openai.jsonl", [calling(call(json.dumps(each) if each else "")) for each in arguments]
        ),
        write("cells.jsonl", [calling(json.dumps(call(each))) for each in arguments]),
        write("structs.parquet", parquet([calling(call(each)) for each in arguments])),
    ):
        assert [value.messages[1]["tool_calls"] for value in values(path)] == list(
            map(call, arguments)
        ), path
    for calls in call("{city"), "f(1)", ["f"]:
        with pytest.raises(UserError, match=r"bad\.jsonl:1: .*message 2.* must be"):
            values(write("bad.jsonl", [calling(calls)]))


@pytest.mark.parametrize("extra", [{"question": "Who hoots?"}, {"answer": "An owl."}])
def test_a_part_of_the_prompt_that_is_not_read_is_named_once(write, caplog, extra):
    row = {"instruction": "Answer.", "input": "", "output": "The owl.", "id": 7}
    path = write(
        "rows.jsonl", [row | {"history": [], "prompt": "Answer."}, row | extra, row | extra]
    )
    values(path, prompt="instruction")
    assert not caplog.text
    values(path)
    assert caplog.text.count("is not read") == 1
    assert f"rows.jsonl:2 (and 1 more): `{min(extra)}`" in caplog.text


def test_unicode_line_separators_do_not_end_a_row(write):
    text = "a\u2028b\x85c\x0cd"
    for path in write("rows.jsonl", [{"text": text}]), write("rows.csv", f"text\n{text}\n"):
        assert [piece.text for piece in values(path)] == [text]


def test_a_row_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK", 100)
    monkeypatch.setattr(rows, "LONGEST_ROW", 1000)
    with pytest.raises(UserError, match=":2: the row is longer than the limit"):
        values(write("rows.jsonl", [{"text": "a"}, {"text": "a" * 5000}]))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@reusing_fixtures
@given(
    st.lists(JSON, min_size=1, max_size=5),
    st.integers(1, 40),
    st.sampled_from([None, 1]),
    st.booleans(),
)
def test_json_is_read_alike_wherever_the_window_ends(
    write, monkeypatch, extras, block, indent, as_array
):
    monkeypatch.setattr(rows, "BLOCK", block)
    records = [{"text": "a", "extra": extra} for extra in extras]
    texts = [json.dumps(record, indent=indent) for record in records]
    path = write("rows.json", "[" + ",\n".join(texts) + "]" if as_array else "\n".join(texts))
    lines = [1 + sum(text.count("\n") + 1 for text in texts[:index]) for index in range(len(texts))]
    assert list(rows.json_rows(DataFile(Path(path)), RowShapes({}))) == list(
        zip(lines, records, strict=True)
    )


@reusing_fixtures
@given(
    st.sampled_from(sorted(SAVED)), st.integers(0, 2000), st.integers(0, 8), st.binary(max_size=4)
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(write, name, at, removed, inserted):
    data = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    at %= len(data)
    try:
        assert values(write(name, data[:at] + inserted + data[at + removed :]))
    except UserError as error:
        assert name in str(error)


FIELD = st.sampled_from(
    ["messages", "prompt", "completion", "system", "input", "text", "role", "content", "weight"]
)
NEAR_ROW = st.recursive(
    st.sampled_from([None, 0, 1.5, "", "user", "assistant"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELD, inner, max_size=4),
)


@reusing_fixtures
@given(st.dictionaries(FIELD, NEAR_ROW))
def test_an_odd_row_is_read_or_refused_but_never_crashes(write, row):
    try:
        assert values(write("rows.jsonl", [row]))
    except UserError as error:
        assert "rows.jsonl" in str(error)


SENTENCES = {
    "cp1251": "Сова охотится ночью, а днём она спит в дупле старого дуба.",  # noqa: RUF001
    "cp932": "ふくろうは夜に飛びます。昼のあいだは、古い木の穴の中で眠っています。",
    "cp1252": "L\u2019été, la chouette chasse près de la forêt où elle a été élevée.",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_file_that_is_not_unicode_is_named_on_every_run(write, load, caplog, encoding):
    clean = load(write("clean.txt", SENTENCES[encoding])).fingerprint
    assert not caplog.text
    path = write("a.txt", SENTENCES[encoding].encode(encoding))
    assert load(path).fingerprint == load(path).fingerprint == clean
    assert caplog.text.count("a.txt is not Unicode, and is read as ") == 2


def test_a_given_encoding_overrides_detection(write, load, stream, tokenizer, caplog):
    path = write("a.txt", b"caf\xe9")
    for encoding in "cp1251", "Latin-1":
        text = tokenizer.decode(stream(load(path, encoding=encoding)))
        assert text == b"caf\xe9</s>".decode(encoding)
    assert "read as cp1251" in caplog.text
    with pytest.raises(UserError, match="not valid Unicode"):
        load(path, encoding="UTF8")
    with pytest.raises(UserError, match="base64"):
        load(path, encoding="base64")


@pytest.mark.parametrize(
    "text", ["\x1b[31mré\x1b[0m", "GIF89a é", "~{<:Ky2;S{#,~}", "a" * (1 << 20) + "é"], ids=len
)
def test_utf8_that_looks_like_something_else_is_utf8(write, text):
    assert "".join(piece.text for piece in values(write("a.txt", text))) == text
