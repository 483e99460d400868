"""The text layer, over an engine that replays given ids."""

import dataclasses

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from model import ModelConfig, Transformer
from scops.errors import UserError
from scops.generation import Engine, Prompt, Sampling, complete
from scops.generation.text_stream import TextStream
from scops.text import Tokenizer


def byte_level():
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "ðŁ", "Ġa"]
    merges = [("a", "b"), ("ð", "Ł"), ("Ġ", "a")]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return Tokenizer(backend, eos_id=0)


def sentencepiece():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁a"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, [("a", "b"), ("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, eos_id=0)


BYTES, PIECES = byte_level(), sentencepiece()
either_tokenizer = pytest.mark.parametrize(
    "tokenizer", [BYTES, PIECES], ids=["byte-level", "sentencepiece"]
)


class Replay(Engine):
    def __init__(self, *rows, steps=3):
        super().__init__(Transformer(ModelConfig(512, 8, 1, 1, 1, 8, 8)), {})
        self.rows, self.steps, self.calls = rows, steps, 0

    def _chunks(self, prompts, sampling, count):
        padded = np.array([(row + [0] * count)[:count] for row in self.rows])
        for start in range(0, count, self.steps):
            self.calls += 1
            yield padded[:, start : start + self.steps]


def piece_by_piece(stream, ids):
    for token in ids:
        shown = len(stream.settled)
        stream.add(token)
        yield stream.settled[shown:]


def run(tokenizer, ids, *, is_chat=True, steps=3, **options):
    pieces, prompts = [], [Prompt([1], is_chat)]
    [completion] = complete(
        Replay(ids, steps=steps),
        tokenizer,
        prompts,
        Sampling(),
        max_tokens=len(ids),
        on_text=pieces.append,
        **options,
    )
    assert "".join(pieces) == completion.text
    return completion


def test_an_emoji_over_three_tokens_comes_whole():
    stream = TextStream(BYTES)
    assert list(piece_by_piece(stream, BYTES.encode("a🦉b"))) == ["a", "", "", "🦉", "b"]


def test_a_stop_string_over_two_tokens_never_shows():
    stream = TextStream(BYTES, ["b!"])
    assert list(piece_by_piece(stream, BYTES.encode("ab?ab!"))) == ["a", "b?", "a", ""]
    assert stream.stopped


@either_tokenizer
@given(data=st.data())
def test_any_ids_stream_as_they_decode_at_once(tokenizer, data):
    ids = data.draw(
        st.lists(st.sampled_from(tokenizer.encode("ab a 🦉é\n b")), min_size=1, max_size=30)
    )
    assert run(tokenizer, ids).text == tokenizer.decode(ids)
    prompt = tokenizer.encode("é ab")
    assert "é ab" + run(tokenizer, ids, is_chat=False).text == tokenizer.decode(prompt + ids)


@either_tokenizer
@given(
    text=st.text("ab 🦉é\n", min_size=1, max_size=30),
    stops=st.lists(st.text("ab 🦉\n", min_size=1, max_size=3), max_size=3),
    steps=st.integers(1, 16),
)
def test_text_ends_before_the_first_whole_stop_string(tokenizer, text, stops, steps):
    ids = tokenizer.encode(text)
    completion = run(tokenizer, ids, stops=stops, steps=steps)
    if not any(stop in text for stop in stops):
        assert (completion.text, completion.ids, completion.finish_reason) == (text, ids, "length")
        return
    seen = tokenizer.decode(completion.ids)
    assert completion.text == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
    assert completion.finish_reason == "stop"
    assert not any(stop in tokenizer.decode(completion.ids[:-1]) for stop in stops)


def test_a_batch_ends_when_every_row_has_stopped_in_its_own_way():
    engine = Replay([*BYTES.encode("xy"), BYTES.eos_id], BYTES.encode("12345." + "6" * 50))
    first, second = complete(
        engine, BYTES, [Prompt([1], True)] * 2, Sampling(seed=5), max_tokens=50, stops=["."]
    )
    assert (first.text, first.ids[-1], first.finish_reason, first.seed) == (
        "xy",
        BYTES.eos_id,
        "stop",
        5,
    )
    assert (second.text, len(second.ids), second.finish_reason, second.seed) == (
        "12345",
        6,
        "stop",
        6,
    )
    assert engine.calls == 2


def test_an_empty_stop_string_is_refused():
    with pytest.raises(UserError, match="cannot be empty"):
        run(BYTES, [1], stops=[""])


THINKER = dataclasses.replace(
    BYTES,
    chat_template="{% for m in messages %}{{ m.content }}|{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<think>\n{% endif %}",
)
QUESTION = {"role": "user", "content": "Why <think>?"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}


@pytest.mark.parametrize(
    ("prefill", "thinking", "text", "expected"),
    [
        ([], None, "Hm.\n</think>\n\nSo.", ("So.", "Hm.", [])),
        ([], None, "Hm", ("", "Hm", [])),
        ([], False, "So.", ("So.", None, [])),
        ([], False, '{"name": "f", "parameters": {"a": 1}}', ("", None, [CALL])),
        ([{"reasoning_content": "H"}], None, "m.</think>So.", ("So.", "Hm.", [])),
        ([{"content": '{"name": "f", '}], None, '"parameters": {"a": 1}}', ("", None, [CALL])),
    ],
)
def test_a_reply_is_parsed_from_where_the_prompt_began_it(prefill, thinking, text, expected):
    messages = [QUESTION, *({"role": "assistant"} | fields for fields in prefill)]
    kwargs = {} if thinking is None else {"enable_thinking": thinking}
    prompt = Prompt.of(messages, THINKER, tools=[{"name": "f"}], template_kwargs=kwargs)
    ids = THINKER.encode(text)
    [reply] = complete(Replay(ids), THINKER, [prompt], Sampling(), max_tokens=len(ids))
    assert reply.text == text
    assert (reply.content, reply.reasoning_content, reply.tool_calls) == expected


def test_a_continued_text_is_not_parsed():
    completion = run(BYTES, BYTES.encode("<think>a</think>b"), is_chat=False)
    assert (completion.content, completion.reasoning_content) == ("<think>a</think>b", None)
