import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from scops.text import Tokenizer


@pytest.fixture(scope="session")
def byte_tokenizer():
    """Makes a tokenizer of single bytes, then <s> at 256, </s> at 257 and the `special` tokens."""

    def make(template=None, *, adds_bos=False, special=()):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(
            models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
        )
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<s>", "</s>", *special])
        if adds_bos:
            backend.post_processor = processors.TemplateProcessing(
                "<s> $A", special_tokens=[("<s>", 256)]
            )
        return Tokenizer(backend, template, bos_id=256, eos_id=257)

    return make
