import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from scops.config import DataConfig
from scops.data import open_dataset
from scops.text import Tokenizer
from scops.text.template import CHATML

SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "scops" / "data"


@pytest.fixture(scope="session")
def byte_tokenizer():
    """Makes tokenizers with one token a byte, so that a test can count tokens by eye."""

    def make(template=CHATML, *, adds_bos=False, eos="</s>", spare_ids=0):
        pieces = [f"spare{index}" for index in range(spare_ids)] + sorted(
            pre_tokenizers.ByteLevel.alphabet()
        )
        backend = tokenizers.Tokenizer(
            models.BPE({piece: index for index, piece in enumerate(pieces)}, [])
        )
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(SPECIAL)
        bos_id = backend.token_to_id("<s>")
        if adds_bos:
            backend.post_processor = processors.TemplateProcessing(
                "<s> $A", special_tokens=[("<s>", bos_id)]
            )
        return Tokenizer(backend, template, bos_id, backend.token_to_id(eos))

    return make


@pytest.fixture(scope="session")
def tokenizer(byte_tokenizer):
    return byte_tokenizer()


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or rows as JSON Lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def load(tokenizer):
    """Opens all of a source for training."""

    def load(source, tokenizer=tokenizer, seq_len=256, seed=0, **settings):
        config = DataConfig(source, seq_len=seq_len, valid_fraction=0, **settings)
        return open_dataset(config, tokenizer, seed=seed)[0]

    return load


@pytest.fixture(scope="session")
def stream():
    """A text dataset's tokens, joined again."""

    def stream(dataset):
        batch = next(dataset.batches(dataset.rows))
        return [int(batch.tokens[0, 0]), *batch.targets[batch.mask].tolist()]

    return stream
