"""Tokenizers rebuilt from a GGUF, against llama.cpp, tokenizer.json and SentencePiece."""

import io
import itertools
import json
import random
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
from gguf import TokenType

from scops.formats import load_tokenizer
from scops.formats.gguf.pre_tokenizers import ALIASES, PRE_TOKENIZERS, pre_tokenizer_name
from scops.formats.gguf.token_names import ENDS, FILL_IN_ROLES
from scops.text import Tokenizer
from tests.conftest import oracle

PARTS = [
    *("the", " The", " keeper", "object", " returns", "She'd", "I'LL", "don't", "x_y"),
    *("camelCase", "HTTPServer", "Café", "ß", "éÉ", "a/b", "./\n", "서울", "naïve"),
    *(" ", "  ", "     ", " " * 37, "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u2028"),
    *("1", "19", "1987", "20045", "3.14", "½", "٣", ".", "...", "?!", "(", "):", "-", "\\n", '"'),
    *("東京", "🌸", "Привет", "<|im_start|>", "<|im_end|>", "</s>", "<tool>"),
]
generator = random.Random(0)
TEXTS = ["", "Steps:\n\n1. Mix", *("".join(generator.choices(PARTS, k=12)) for _ in range(300))]
MARKS = "cafe\u0301 हिन्दी ภาษาไทยที่นี่ x\u0301\u0302!"


def prefixed(metadata):
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


@pytest.fixture(scope="module")
def llama_tokenize(llama_cpp):
    def tokenize(path, text):
        command = [
            llama_cpp / "llama-tokenize",
            "-m",
            path,
            "--stdin",
            "--ids",
            "--no-escape",
            "--log-disable",
        ]
        return json.loads(
            subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout
        )

    return tokenize


@pytest.fixture(scope="module")
def smollm2_gguf(smollm2, write_gguf, tmp_path_factory):
    content = json.loads((smollm2 / "tokenizer.json").read_text())
    vocabulary, special = (
        content["model"]["vocab"],
        {token["content"] for token in content["added_tokens"]},
    )
    tokens = sorted(vocabulary, key=vocabulary.get)
    metadata = {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [
            int(TokenType.CONTROL if token in special else TokenType.NORMAL) for token in tokens
        ],
        "merges": [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in content["model"]["merges"]
        ],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    path = tmp_path_factory.mktemp("smollm") / "vocabulary.gguf"
    return lambda pre: write_gguf(path, prefixed(metadata | {"pre": pre}))


@pytest.fixture
def pairs_gguf(write_gguf, tmp_path):
    """Any two neighbouring bytes of the texts merge, so that a misplaced cut changes the ids."""
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(spelled, _)] = to_bytes.pre_tokenize_str("".join(TEXTS[:100]) + MARKS)
    pairs = sorted(set(itertools.pairwise(spelled)))
    random.Random(0).shuffle(pairs)
    # No merge makes the last one, so only ignore_merges reaches it.
    tokens = [*sorted(to_bytes.alphabet()), *map("".join, pairs), "Ġzzz"]

    def write(pre, added=(), kind=TokenType.USER_DEFINED, **keys):
        metadata = keys | {
            "model": "gpt2",
            "pre": pre,
            "tokens": [*tokens, *added],
            "token_type": [int(TokenType.NORMAL)] * len(tokens) + [int(kind)] * len(added),
            "merges": [" ".join(pair) for pair in pairs],
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        return write_gguf(tmp_path / "pairs.gguf", prefixed(metadata))

    return write


@pytest.fixture(scope="module")
def sentencepiece_model():
    """Trained with Llama 2's settings."""
    sentencepiece, model = oracle("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for topic in topics.values() for line in topic.split("\n")[:60]),
        model_writer=model,
        model_type="bpe",
        vocab_size=1500,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def sentencepiece_gguf(sentencepiece_model, write_gguf, tmp_path):
    def write(*, tied_spaces=False, added=("<tool>",), **settings):
        model, ids = sentencepiece_model, range(len(sentencepiece_model))
        pieces = [model.id_to_piece(index) for index in ids]
        types = [
            TokenType.UNKNOWN,
            *[TokenType.CONTROL] * 2,
            *[TokenType.BYTE] * 256,
            *[TokenType.NORMAL] * len(ids),
        ]
        # Llama 2 gives all its runs of spaces the same, lowest score.
        scores = [
            -1e9 if tied_spaces and set(pieces[index]) == {"▁"} else model.get_score(index)
            for index in ids
        ]
        metadata = settings | {
            "model": "llama",
            "tokens": [*pieces, *added],
            "scores": scores + [0.0] * len(added),
            "token_type": [*map(int, types[: len(ids)])]
            + [int(TokenType.USER_DEFINED)] * len(added),
        }
        return write_gguf(tmp_path / "spm.gguf", prefixed(metadata))

    return write


@pytest.mark.parametrize("pre", ["llama-bpe", "qwen2", "smollm"])
def test_byte_level_bpe_is_that_of_tokenizer_json_and_llama_cpp(request, llama_tokenize, pre):
    if pre == "smollm":
        path, folder = (
            request.getfixturevalue("smollm2_gguf")(pre),
            request.getfixturevalue("smollm2"),
        )
    else:
        models = request.getfixturevalue("shared") / "models"
        folder = models / pre.removesuffix("-bpe")
        (path,) = models.glob(f"{folder.name}-*.gguf")
    ours, theirs = (
        load_tokenizer(path),
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    assert pre_tokenizer_name(theirs) == pre
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text, add_special_tokens=False)) == text
    assert ours.encode("".join(TEXTS)) == llama_tokenize(path, "".join(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize("pre", [*PRE_TOKENIZERS, *ALIASES])
def test_each_pre_tokenizer_splits_a_real_vocabulary_as_llama_cpp_does(
    smollm2_gguf, llama_tokenize, pre
):
    path = smollm2_gguf(pre)
    # Builds of llama.cpp differ over whether tekken's words take combining marks.
    text = "".join(TEXTS) + ("" if pre == "tekken" else MARKS)
    assert load_tokenizer(path).encode(text) == llama_tokenize(path, text)


@pytest.mark.parametrize("pre", [*PRE_TOKENIZERS, *ALIASES])
def test_each_pre_tokenizer_cuts_where_llama_cpp_does(pairs_gguf, llama_tokenize, pre):
    path = pairs_gguf(pre)
    text = "".join(TEXTS[:100]) + " zzz" + ("" if pre == "tekken" else MARKS)
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode(text) == llama_tokenize(path, text)
    assert pre_tokenizer_name(tokenizer.backend) == ALIASES.get(pre, pre)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen35", "qwen2", "llama-bpe", "deepseek-coder", "llama-spm", "gemma-4"]
)
def test_a_published_vocabulary_gives_llama_cpps_ids(llama_cpp_source, llama_tokenize, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    tokenizer = load_tokenizer(path)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
    text = "".join(TEXTS) + MARKS
    assert tokenizer.encode(text) == llama_tokenize(path, text)


ADDED = ["<|café|>", "señor", "ĠĠx", "<東京>", "<|é▁ü|>", "(a.b)é", "<🌸 ñ>", "<Привет>"]


def test_an_added_token_in_any_script_is_one_token_and_decodes_as_it_is_spelled(
    pairs_gguf, sentencepiece_gguf, llama_tokenize, tmp_path
):
    text = "é".join(ADDED)
    for path in pairs_gguf("qwen2", ADDED), sentencepiece_gguf(added=ADDED, add_space_prefix=False):
        load_tokenizer(path).save(tmp_path / path.stem)
        for tokenizer in load_tokenizer(path), Tokenizer.load(tmp_path / path.stem):
            assert tokenizer.encode(text) == llama_tokenize(path, text)
            assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize("keys", [{}, {"fim_sep_token_id": 7, "fim_pre_token_id": 8}])
def test_generation_stops_where_llama_cpp_stops(pairs_gguf, llama_cpp, llama_tokenize, keys):
    names = [names[0] for names in FILL_IN_ROLES.values()]
    names += ["</s>", "<|im_end|>", "<|endoftext|>", "<EOT>", "[EOS]", "<eos>", ENDS[-1], "<other>"]
    path = pairs_gguf("qwen2", names, TokenType.NORMAL, **keys)
    command = [llama_cpp / "llama-tokenize", "-m", path, "-p", "a"]
    log = subprocess.run(command, check=True, capture_output=True).stderr.decode(errors="replace")
    tokenizer = load_tokenizer(path)
    assert set(tokenizer.stop_ids) == set(map(int, re.findall(r"EOG token += (\d+)", log)))
    assert tokenizer.encode("".join(names)) == llama_tokenize(path, "".join(names))


def test_sentencepiece_is_that_of_its_library(sentencepiece_model, sentencepiece_gguf, tmp_path):
    load_tokenizer(sentencepiece_gguf()).save(tmp_path / "saved")
    tokenizer = Tokenizer.load(tmp_path / "saved")
    for text in (text for text in TEXTS if "</s>" not in text and "<tool>" not in text):
        assert tokenizer.encode(text) == sentencepiece_model.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text)[1:]) == text
    assert tokenizer.stop_ids == (2,)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tied_spaces": True},
        {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True},
    ],
)
def test_sentencepiece_is_that_of_llama_cpp(sentencepiece_gguf, llama_tokenize, settings):
    path, text = sentencepiece_gguf(**settings), "".join(TEXTS)
    ids = load_tokenizer(path).encode(text)
    if settings.get("add_eos_token"):
        assert ids.pop() == 2  # llama-tokenize adds no special token to a file without a BOS.
    assert ids == llama_tokenize(path, text)


def test_an_end_of_turn_is_one_token_whatever_type_the_file_gives_it(
    edited_gguf, llama_gguf, llama_tokenize
):
    tokens, types = (
        llama_gguf[0][f"tokenizer.ggml.{key}"].copy() for key in ("tokens", "token_type")
    )
    types[tokens.index("<|im_end|>")] = int(TokenType.NORMAL)
    path = edited_gguf({"tokenizer.ggml.token_type": types})
    assert load_tokenizer(path).encode("Yes.<|im_end|>\n") == llama_tokenize(
        path, "Yes.<|im_end|>\n"
    )


def test_the_template_and_every_stop_id_come_from_the_file(edited_gguf, llama_gguf):
    tokenizer = load_tokenizer(
        edited_gguf({"tokenizer.ggml.eos_token_id": 509, "tokenizer.ggml.eot_token_id": 510})
    )
    assert tokenizer.stop_ids == (509, 510, 511)
    assert tokenizer.chat_template == llama_gguf[0]["tokenizer.chat_template"]
    assert load_tokenizer(edited_gguf({"tokenizer.ggml.eos_token_ids": [7, 511, 9]})).stop_ids == (
        511,
        7,
        9,
    )


def test_what_an_export_needs_comes_with_the_tokenizer(edited_gguf):
    ids = {"tokenizer.ggml.fim_pre_token_id": 5, "tokenizer.ggml.pre": "falcon3"}
    others = {"tokenizer.chat_template.tool_use": "{{ tools }}", "general.sampling.temp": 0.6}
    tokenizer = load_tokenizer(edited_gguf(ids | others | {"tokenizer.ggml.fim_pad_token_id": 999}))
    assert tokenizer.gguf_metadata == ids
    assert tokenizer.named_templates == {"tool_use": "{{ tools }}"}
    assert tokenizer.generation_defaults == {"temperature": 0.6, "do_sample": True}
