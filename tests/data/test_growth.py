"""A long conversation costs what is kept of it."""

import subprocess
import sys
from pathlib import Path

import pytest

from scops.data import chat
from scops.text import template
from tests.data.chat_examples import conversation, examples
from tests.data.test_chat import ASSISTANT, LLAMA_3, MOVING_SYSTEM, QWEN_3

UNDER_A_CAP = """
import resource, sys
from scops.config import DataConfig
from scops.data import open_dataset
from scops.text import Tokenizer

def megabytes(name):
    return int(open("/proc/self/status").read().partition(name)[2].split()[0]) >> 10

def tokens(path):
    return open_dataset(DataConfig(path), Tokenizer.load(sys.argv[1]), seed=0)[0].stats.tokens

tokens(sys.argv[2])
before = megabytes("VmHWM:")
resource.setrlimit(resource.RLIMIT_DATA, [megabytes("VmData:") + 400 << 20] * 2)
for path in sys.argv[3:]:
    print(tokens(path), megabytes("VmHWM:") - before)
"""


def exchanges(count):
    return conversation(*(f"This is turn {number}." for number in range(2 * count)), system="Hi.")


@pytest.fixture
def rendered(monkeypatch):
    """The size of each request to the template."""
    sizes, ask = [], template._worker.ask
    monkeypatch.setattr(template._worker, "ask", lambda text: sizes.append(len(text)) or ask(text))
    return sizes


@pytest.mark.parametrize("source", [LLAMA_3, QWEN_3 + ASSISTANT, MOVING_SYSTEM])
def test_short_cuts_change_no_example(write, load, byte_tokenizer, monkeypatch, tmp_path, source):
    row, wordy = exchanges(50), exchanges(2)
    row["messages"][4]["weight"] = 0
    wordy["messages"][2]["content"] = "<think>\n" + "hm " * 20_000 + "\n</think>\n\nYes."
    path, tokenizer = write("a.jsonl", [row, wordy, exchanges(18)]), byte_tokenizer(source)
    quick = load(path, tokenizer, 2048)
    monkeypatch.setattr(chat, "FEW_REPLIES", 1000)
    monkeypatch.setattr(chat, "CHARACTERS_A_TOKEN", 1000)
    slow = load(path, tokenizer, 2048, cache=str(tmp_path / "other"))
    assert quick.stats == slow.stats and list(examples(quick)) == list(examples(slow))


@pytest.mark.parametrize("source", [LLAMA_3, QWEN_3 + ASSISTANT])
def test_exchanges_past_the_length_cost_nothing(write, load, byte_tokenizer, rendered, source):
    costs = []
    for count in 100, 1000:
        load(write("a.jsonl", [exchanges(count)]), byte_tokenizer(source), 2048)
        costs.append(sum(rendered))
        rendered.clear()
    assert costs[1] < 1.1 * costs[0]


def test_exchanges_that_are_kept_cost_in_proportion(write, load, byte_tokenizer, rendered):
    costs = []
    for count in 30, 300:
        assert not load(
            write("a.jsonl", [exchanges(count)]), byte_tokenizer(LLAMA_3), 1 << 15
        ).stats.truncated
        costs.append(sum(rendered))
        rendered.clear()
    assert costs[1] < 11 * costs[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("turns", [1, 1000])
def test_memory_stays_near_the_rows_size(write, tokenizer, tmp_path, turns):
    def row_of(megabytes):
        reply = "The owl hunts. " * int(megabytes * 1e6 / 15 / turns + 1)
        return write(f"{megabytes}.jsonl", [conversation(*["Go on.", reply] * turns)])

    tokenizer.save(tmp_path / "tokenizer")
    command = [
        sys.executable,
        "-c",
        UNDER_A_CAP,
        tmp_path / "tokenizer",
        *map(row_of, (0, 1.2, 12)),
    ]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    for megabytes, line in zip((1.2, 12), output.splitlines(), strict=True):
        tokens, growth = map(int, line.split())
        assert tokens > 2000 and growth < 30 + 5 * megabytes
