"""The Python interface, against transformers and against the commands."""

import pytest

from scops import UserError, load


@pytest.fixture(scope="module")
def model(llama):
    return load(llama, dtype="float32")


def test_generate_gives_transformers_greedy_text(model, reference, torch):
    ids = model.tokenizer.encode("The for statement")
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[
        0, len(ids) :
    ].tolist()
    [completion] = model.complete(["The for statement"], max_tokens=5)
    assert completion.ids == expected
    assert model.generate("The for statement", max_tokens=5) == completion.text


def test_score_gives_transformers_loss_and_cuts_windows_as_eval_does(
    model, reference, torch, scops, llama, tmp_path
):
    (tmp_path / "text.txt").write_text(
        text := "An owl sees a mouse, and flies over the dark woods. " * 2
    )
    ids = torch.tensor([model.tokenizer.encode(text)])
    assert model.score(text) == (
        ids.numel() - 1,
        pytest.approx(reference(ids, labels=ids).loss.item(), abs=1e-4),
    )

    [row] = scops(
        "eval", llama, tmp_path / "text.txt", "--seq-len", 16, "--dtype", "float32", "--json"
    ).rows
    assert model.score(text, seq_len=16) == (row["tokens"], pytest.approx(row["nll"], abs=1e-6))
    assert model.score_file(tmp_path / "text.txt", seq_len=16) == (row["tokens"], row["nll"])


def test_one_prompt_is_not_taken_for_a_batch_nor_a_batch_for_one(model):
    for mistake in (lambda: model.complete("owl"), lambda: model.generate(["owl", "bat"])):
        with pytest.raises(UserError, match="complete takes a list"):
            mistake()
    with pytest.raises(UserError, match="nothing to score"):
        model.score("")
