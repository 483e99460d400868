"""`--draft`, and `scops.load(draft=...)` under it."""

import re

import pytest

from tests.formats.conftest import gguf_contents, write_gguf  # noqa: F401 (they are fixtures)
from tests.formats.test_mtp import folder_with_block, gguf_with_block

REPEATING = "--prompt", "the owl and the owl and", "--max-tokens", 24, "--temperature", 0


@pytest.mark.slow
def test_a_draft_gives_the_same_reply_and_reports_its_acceptance(scops, llama, monkeypatch):
    monkeypatch.setattr("scops.generation.engine.Backoff.pays", lambda *_: True)
    command = "infer", llama, *REPEATING, "--dtype", "float32"
    [plain] = scops(*command, "--json").rows
    [drafted] = scops(*command, "--json", "--draft", llama, "--draft-tokens", 2).rows
    assert drafted["ids"] == plain["ids"]
    assert (plain["drafted_tokens"], plain["accepted_tokens"]) == (0, 0)
    assert (drafted["drafted_tokens"], drafted["accepted_tokens"]) == (16, 16)

    shown = scops(*command, "--draft", "ngram")
    assert shown.out == plain["text"] + "\n"
    assert re.search(r"\d+% of \d+ drafted tokens accepted", shown.err)


@pytest.fixture(params=["gguf", "folder"])
def with_block(request, tiny_model, gguf_contents, write_gguf, tmp_path):  # noqa: F811
    if request.param == "folder":
        return folder_with_block(tiny_model("qwen3.5"), tmp_path / "folder")
    metadata, tensors = gguf_contents(tiny_model("qwen3.5-f32.gguf"))
    metadata, block = gguf_with_block(metadata, tensors)
    return write_gguf(tmp_path / "whole.gguf", metadata, tensors | block)


@pytest.mark.slow
def test_a_model_drafts_with_its_own_block(scops, with_block, monkeypatch):
    monkeypatch.setattr("scops.generation.engine.Backoff.pays", lambda *_: True)
    command = "infer", with_block, *REPEATING, "--dtype", "float32", "--json"
    [plain] = scops(*command).rows
    [drafted] = scops(*command, "--draft", "mtp").rows
    assert drafted["ids"] == plain["ids"]
    assert drafted["drafted_tokens"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--draft", "mtp"], "is a llama model, which has no block for multi-token prediction"),
        (["--draft", "ngrams"], "a draft is ngram, mtp or a model, and ngrams does not exist"),
        (["--draft", ""], "--draft is empty"),
    ],
)
def test_a_bad_draft_is_refused(scops, llama, flags, message):
    outcome = scops("infer", llama, *REPEATING, *flags)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("command", [("infer", *REPEATING), ("serve", "--port", 0)])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--draft", "ngram", "--draft-tokens", 16], "from 1 to 15 tokens, not 16"),
        (["--draft", "mtp", "--draft-tokens", 0], "from 1 to 15 tokens, not 0"),
        (["--draft-tokens", 3], "needs a draft"),
    ],
)
def test_bad_draft_tokens_are_refused_before_the_model_is_read(scops, command, flags, message):
    outcome = scops(*command, "no/such/model.gguf", *flags)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.slow
def test_a_drafter_that_can_never_pay_is_named_at_the_start(scops, llama):
    as_large = scops("infer", llama, *REPEATING, "--draft", llama)
    assert "the drafter is too large" in as_large.err and "nothing drafted" in as_large.err
    assert "too large" not in scops("infer", llama, *REPEATING, "--draft", "ngram").err


def test_a_draft_with_another_vocabulary_is_refused(scops, llama, tmp_path):
    for file in llama.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|turn|>"))
    outcome = scops("infer", llama, *REPEATING, "--draft", tmp_path)
    assert outcome.status == 2
    assert "another vocabulary: its token 510 is '<|turn|>'" in outcome.err
