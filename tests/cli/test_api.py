"""The Python interface, against transformers and against the commands."""

import numpy as np
import pytest

from scops import UserError, export_model, load, plot, train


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


def test_a_generator_and_numbers_of_other_types_are_taken_for_what_they_mean(model):
    [expected] = model.complete(["The owl"], max_tokens=3)
    [found] = model.complete(iter(["The owl"]), max_tokens=3.0, top_k=np.int64(0), stop=("?!",))
    assert found.ids == expected.ids and len(found.ids) == 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, _: model.generate("a", max_tokens=2.5), "max_tokens=2.5"),
        (lambda model, _: model.generate("a", temprature=1), "temprature"),
        (lambda model, _: model.generate("a", stop=[7]), "stop"),
        (lambda model, _: model.generate("a", thinking=False), "need a conversation"),
        (lambda model, _: model.generate([{"role": "user", "content": None}]), "no content"),
        (lambda model, _: model.generate([]), "no message"),
        (lambda model, _: model.generate(None), "takes a text"),
        (lambda model, _: model.complete([{"role": "user", "content": "a"}]), "takes a list"),
        (lambda model, _: model.score(["a"]), "text="),
        (lambda model, _: model.score_file("absent.txt"), "absent.txt"),
        (lambda _, path: load(path, adapter=""), "adapter is empty"),
        (lambda _, path: load(path, kernels="palas"), "kernels must be"),
        (lambda _, path: load(path, kernels="pallas", dtype="float32"), "pallas needs"),
        (lambda _, path: load(None), "source=None"),
        (lambda _, path: export_model(path, "a.gguf", quantize=""), "quantize is empty"),
        (lambda _, path: train("tiny"), "load_config"),
        (lambda _, path: plot(path), "list"),
    ],
)
def test_a_mistake_raises_user_error(model, llama, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(model, llama)


def test_any_spelling_of_a_conversation_gives_transformers_prompt(model, llama, transformers):
    oracle = transformers.AutoTokenizer.from_pretrained(llama)
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    begun = [*plain, {"role": "assistant", "content": "Because"}]
    asked = oracle.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
    continued = oracle.apply_chat_template(begun, continue_final_message=True, tokenize=False)
    parts = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    for prompt, text in [
        ([{"role": "developer", "content": "Be brief."}, parts], asked),
        ([{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Why?"}], asked),
        ({"system": "Be brief.", "question": "Why?"}, asked),
        (begun, continued),
        (oracle.bos_token + asked, asked),
    ]:
        assert model.complete([prompt], max_tokens=1)[0].prompt_ids == oracle.encode(text)


def test_an_export_is_checked_against_its_source(llama, tmp_path):
    report = export_model(llama, tmp_path / "out.gguf", quantize="f16", dtype="float32")
    assert (report.type, report.bytes) == ("f16", (tmp_path / "out.gguf").stat().st_size)
    assert report.kl < 1e-5 and report.top1_agreement > 0.99
