"""Conversations: which tokens are targets, and how examples share a row."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from scops.config import DataConfig
from scops.data import open_dataset, open_evaluation
from scops.data.packing import pack
from scops.errors import UserError
from scops.text import Tokenizer
from scops.text.template import CHATML
from tests.data.chat_examples import conversation, examples, replies

# Small templates, each with the trait of a family that makes its targets hard to find.
ASSISTANT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    + CHATML
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
)
LLAMA_3 = (
    HEADERS
    + "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
ALWAYS_PROMPTS = HEADERS + "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
QWEN_3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set thought, _, answer = m.content.rpartition('</think>\n\n') %}"
    "{% if loop.last and m.role == 'assistant' %}<think>\n"
    "{{ m.reasoning_content or thought.removeprefix('<think>').strip() }}\n</think>\n\n{% endif %}"
    "{{ answer }}<|im_end|>\n{% endfor %}"
)
NO_THOUGHTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
)
MOVING_SYSTEM = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[INST]{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
TEMPLATES = {
    "chatml": (CHATML, "<|im_end|>"),
    "none": (None, "<|im_end|>"),
    "default system": (DEFAULT_SYSTEM, "<|im_end|>"),
    "llama 3": (LLAMA_3, "<|eot_id|>"),
    "always prompts": (ALWAYS_PROMPTS, "<|eot_id|>"),
    "qwen 3": (QWEN_3 + ASSISTANT, "<|im_end|>"),
    "moving system": (MOVING_SYSTEM, "</s>"),
    "no stop token": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}",
        "</s>",
    ),
}


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_targets_are_the_replies_in_the_context_of_generation(
    write, load, byte_tokenizer, name, adds_bos
):
    template, end = TEMPLATES[name]
    tokenizer = byte_tokenizer(template, adds_bos=adds_bos)
    # Replies that a search would find first in a prompt, or in the template's own words.
    answers = ["yes", "assistant", "🦉\n\nsûr"]
    row = conversation("yes", answers[0], "assistant", answers[1], "?", answers[2], system="yes")
    found = list(replies(load(write("a.jsonl", [row]), tokenizer, 1024), tokenizer))
    assert [text for _, text in found] == [answer + end for answer in answers]
    for turn, (context, _) in enumerate(found):
        prompt = tokenizer.encode_chat(row["messages"][: 2 + 2 * turn], add_generation_prompt=True)
        filler = tokenizer.encode("<think>\n\n</think>\n\n", add_special_tokens=False) * (
            name == "qwen 3"
        )
        assert context == prompt + filler
        assert context.count(tokenizer.bos_id) == int(adds_bos or "bos_token" in (template or ""))


def test_turns_share_an_example_unless_the_template_rewrites_them(write, load, byte_tokenizer):
    path = write("a.jsonl", [conversation("a", "b", "c", "d")])
    assert load(path, byte_tokenizer(LLAMA_3)).stats.examples == 1
    assert load(path, byte_tokenizer(QWEN_3 + ASSISTANT)).stats.examples == 2


def test_reasoning_is_learned_in_its_turn_and_gone_from_the_next(write, load, byte_tokenizer):
    tokenizer = byte_tokenizer(QWEN_3 + ASSISTANT)
    row = conversation("a", "<think>\nfirst\n</think>\n\nb", "c", "d")
    row["messages"][-1]["reasoning_content"] = "second"
    (_, first), (context, second) = replies(load(write("a.jsonl", [row]), tokenizer), tokenizer)
    assert (first, second) == (
        "<think>\nfirst\n</think>\n\nb<|im_end|>",
        "<think>\nsecond\n</think>\n\nd<|im_end|>",
    )
    assert "first" not in tokenizer.decode(context)


@pytest.mark.parametrize("opened", ["", "<think>\n"])
def test_reasoning_survives_a_template_that_never_shows_it(write, load, byte_tokenizer, opened):
    tokenizer = byte_tokenizer(
        NO_THOUGHTS + ASSISTANT.replace("assistant\n", f"assistant\n{opened}")
    )
    reply = "<think>\nhm\n</think>b"
    [(context, text)] = replies(
        load(write("a.jsonl", [conversation("a", reply)]), tokenizer), tokenizer
    )
    assert (
        tokenizer.decode(context).endswith(f"assistant\n{opened}")
        and opened + text == reply + "<|im_end|>"
    )


@pytest.mark.parametrize(
    ("reply", "given", "learned"),
    [("b", "<think>\n\n</think>\n\n", "b"), (" <think>hm</think>b", "<think>\n", "hm</think>b")],
)
def test_a_think_block_that_the_prompt_opens_is_opened_once_and_closed(
    write, load, byte_tokenizer, reply, given, learned
):
    tokenizer = byte_tokenizer(
        NO_THOUGHTS + ASSISTANT.replace("assistant\n", "assistant\n<think>\n")
    )
    [(context, text)] = replies(
        load(write("a.jsonl", [conversation("a", reply)]), tokenizer), tokenizer
    )
    assert (
        tokenizer.decode(context).endswith(f"assistant\n{given}") and text == f"{learned}<|im_end|>"
    )


def test_reasoning_cannot_follow_a_think_block_that_the_prompt_closes(write, load, byte_tokenizer):
    tokenizer = byte_tokenizer(
        NO_THOUGHTS + ASSISTANT.replace("assistant\n", "assistant\n<think>\n</think>")
    )
    with pytest.raises(UserError, match=r"a\.jsonl:2: the reply could never be generated"):
        load(
            write("a.jsonl", [conversation("a", "b"), conversation("a", "<think>\nhm\n</think>b")]),
            tokenizer,
        )


def test_an_end_of_turn_that_is_not_read_as_its_token_is_refused(write, load, byte_tokenizer):
    tokenizer = byte_tokenizer()
    tokenizer.backend.add_special_tokens([AddedToken("<|im_end|>", single_word=True, special=True)])
    with pytest.raises(UserError, match="could never stop"):
        load(write("a.jsonl", [conversation("a", "b")]), tokenizer)


def test_a_reply_that_the_template_refuses_is_named(write, load, byte_tokenizer):
    no_thinking = byte_tokenizer(
        QWEN_3 + ASSISTANT.replace("assistant\n", "assistant\n<think>\n\n</think>\n\n")
    )
    path = write(
        "a.jsonl",
        [conversation("a", "b"), conversation("a", "<think>\nhm\n</think>\n\nb", system="c")],
    )
    with pytest.raises(UserError, match=r"a\.jsonl:2: the reply could never be generated"):
        load(path, no_thinking)
    strict = byte_tokenizer(
        "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + CHATML
    )
    with pytest.raises(UserError, match=r"a\.jsonl:2: .*No system role"):
        load(path, strict)


def test_tool_calls_are_learned_or_refused_but_never_left_out(write, load, byte_tokenizer):
    row = conversation("6 times 7?", None)
    row["messages"][1]["tool_calls"] = [{"name": "times", "arguments": [6, 7.0]}]
    row["messages"] += [
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "It is 42."},
    ]
    path = write("a.jsonl", [row])
    calls = "message['content'] + (message.tool_calls | tojson if message.tool_calls else '')"
    tokenizer = byte_tokenizer(CHATML.replace("message['content']", calls))
    texts = [text for _, text in replies(load(path, tokenizer), tokenizer)]
    assert texts == ['[{"name": "times", "arguments": [6, 7.0]}]<|im_end|>', "It is 42.<|im_end|>"]
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*leave out `tool_calls`"):
        load(path)


def test_smollm2_agrees_with_transformers(write, load, smollm2, transformers):
    """Its padding, EOS and end of turn are one id, and it has a default system prompt."""
    tokenizer = Tokenizer.load(smollm2)
    row = conversation("Count.", "1, 2\n\n3.", "Again!", "One, two.")
    [(ids, flags)] = examples(load(write("a.jsonl", [row]), tokenizer))

    oracle = transformers.PreTrainedTokenizerFast(tokenizer_file=str(smollm2 / "tokenizer.json"))
    whole = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    tagged = (
        "{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}"
    )
    expected = oracle.apply_chat_template(
        row["messages"],
        chat_template=tokenizer.chat_template.replace(whole, tagged),
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    assert ids == expected["input_ids"][:-1]  # less the line end after the last turn
    assert flags == expected["assistant_masks"][:-1] and flags[-1] and ids[-1] == tokenizer.eos_id


def test_gsm8k_packs_at_least_95_percent_full(load, shared, smollm2):
    tokenizer, path = Tokenizer.load(smollm2), shared / "data/gsm8k_train.jsonl"
    dataset = load(str(path), tokenizer, 2048)
    filled = (next(dataset.batches(dataset.rows)).segment_ids >= 0).mean()
    assert dataset.stats.fill == pytest.approx(filled) and filled >= 0.95
    answers = [
        json.loads(line)["answer"] + "<|im_end|>" for line in path.read_text().split("\n") if line
    ]
    assert sorted(text for _, text in replies(dataset, tokenizer)) == sorted(answers)


def test_long_rows_are_cut_or_dropped_and_counted_aloud(write, load, tokenizer, caplog):
    rows = [
        conversation("a", "b"),
        conversation("a", "c" * 99),
        conversation("a" * 99, "d"),
        conversation("a", ""),
    ]
    dataset = load(write("a.jsonl", rows), seq_len=30)
    assert sorted(text for _, text in replies(dataset, tokenizer)) == ["b<|im_end|>", "c" * 11]
    assert dataclasses.astuple(dataset.stats) == (2, 21 + 30, 2 + 11, 2, 1, 51 / 60)
    assert all(notice in caplog.text for notice in ("dropped 2", "cut 1 of 2", "a.jsonl:4"))


def test_an_example_that_just_fits_keeps_its_end_of_turn(write, load):
    path = write("a.jsonl", [conversation("a", "b")])
    assert [load(path, seq_len=length).stats.truncated for length in (21, 20)] == [0, 1]
    with pytest.raises(UserError, match=r"No example in data\.train"):
        load(path, seq_len=19)
    with pytest.raises(UserError, match=r"No example in data\.train"):
        load(write("b.jsonl", [conversation("a")]))


def test_validation_takes_whole_conversations(write, byte_tokenizer):
    tokenizer = byte_tokenizer(QWEN_3 + ASSISTANT)
    path = write("a.jsonl", [conversation("a", str(index), "b", str(index)) for index in range(40)])
    splits = open_dataset(DataConfig(path, seq_len=256, valid_fraction=0.25), tokenizer, seed=0)
    train, valid = ({text for _, text in replies(dataset, tokenizer)} for dataset in splits)
    assert (len(train), len(valid)) == (30, 10) and not train & valid
    assert [dataset.stats.examples for dataset in splits] == [60, 20]


def test_the_example_shows_its_targets(write, tokenizer):
    path = write("a.jsonl", [conversation("[b]Hi[/b] {{ 1 }}", "Hoo 🦉"), conversation("a", "b")])
    assert open_evaluation(path, tokenizer, seq_len=128).example() == [
        ("<|im_start|>user\n[b]Hi[/b] {{ 1 }}<|im_end|>\n<|im_start|>assistant\n", False),
        ("Hoo 🦉<|im_end|>", True),
    ]


def test_the_bundled_instructions_are_all_usable(load):
    stats = load("builtin:instructions").stats
    assert stats.examples > 100 and stats.dropped == stats.truncated == 0


@given(
    st.integers(1, 300).flatmap(
        lambda room: st.tuples(st.just(room), st.lists(st.integers(1, room)))
    )
)
def test_packing_places_each_example_once_and_wastes_little(case):
    capacity, lengths = case[0], np.array(case[1], np.int64)
    rows = pack(lengths, capacity)
    assert sorted(example for row in rows for example in row) == list(range(len(lengths)))
    loads = sorted(lengths[row].sum() for row in rows)
    assert all(load <= capacity for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > capacity  # No two rows could have been one.


def test_examples_do_not_depend_on_the_day_they_were_made(write, load, byte_tokenizer):
    tokenizer = byte_tokenizer("{{ strftime_now('%d %b %Y, %f') }}" + CHATML)
    dataset = load(write("a.jsonl", [conversation("a", "b", "c", "d")]), tokenizer)
    assert dataset.stats.examples == 1
    assert dataset.example()[0][0].startswith("26 Jul 2024, 000000<|im_start|>")
