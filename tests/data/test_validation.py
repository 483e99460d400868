"""What is held out is never trained on, and neither are a run's own files."""

import pytest

from scops.config import DataConfig
from scops.data import open_dataset
from tests.data.chat_examples import conversation, replies

KINDS = {
    "chat": lambda number: conversation("Count.", f"{number:03}"),
    "text": lambda number: {"text": f"{number:03}"},
}


@pytest.fixture
def numbers(tokenizer, stream):
    def numbers(dataset):
        if dataset.chat:
            return sorted(int(text[:3]) for _, text in replies(dataset, tokenizer))
        documents = tokenizer.decode(stream(dataset)).split("</s>")
        return sorted(int(text[-3:]) for text in documents if len(text) >= 3)

    return numbers


@pytest.mark.parametrize("kind", KINDS)
def test_copies_of_named_validation_are_left_out(write, tokenizer, numbers, tmp_path, caplog, kind):
    write("data/train.jsonl", [*map(KINDS[kind], range(6))])
    held_out = write("data/valid.jsonl", [*map(KINDS[kind], [2, 7])])
    train, valid = open_dataset(DataConfig(f"{tmp_path}/data", held_out, 64), tokenizer, seed=0)
    assert (numbers(train), numbers(valid)) == ([0, 1, 3, 4, 5], [2, 7]) and train.corrected
    assert "valid.jsonl is in data.valid" in caplog.text and "1 rows" in caplog.text
    train, valid = open_dataset(DataConfig(held_out, held_out), tokenizer, seed=0)
    assert (numbers(train), valid) == ([2, 7], None) and "no validation" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_listed_three_times_is_split_once(write, tokenizer, numbers, kind):
    path = write("a.jsonl", [*map(KINDS[kind], range(200))])
    once, thrice = (
        open_dataset(DataConfig([path] * times, None, 40, 0.1), tokenizer, seed=0)
        for times in (1, 3)
    )
    assert numbers(thrice[1]) == numbers(once[1]) and len(numbers(once[1])) >= 19
    assert numbers(thrice[0]) == sorted(numbers(once[0]) * 3)
    assert not set(numbers(thrice[0])) & set(numbers(thrice[1]))


@pytest.mark.parametrize("source", ["data", "data/**", "data/**/*.txt"])
def test_a_run_inside_the_data_is_left_out(write, tokenizer, stream, tmp_path, source):
    write("data/a.txt", "owl")
    write("data/run/log.txt", "step 1")
    config = DataConfig(f"{tmp_path}/{source}", cache=f"{tmp_path}/data/cache")
    for _ in range(2):
        train, _ = open_dataset(config, tokenizer, seed=0, exclude=[tmp_path / "data/run"])
        assert tokenizer.decode(stream(train)) == "owl</s>"
