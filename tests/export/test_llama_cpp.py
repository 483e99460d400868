"""GGUF exports, as llama.cpp reads them."""

import dataclasses
import io

import gguf
import jax
import numpy as np
import pytest

from model import ModelConfig, RopeScaling, Transformer
from scops.config import DataConfig
from scops.data import train_tokenizer
from scops.export import export_model
from scops.formats import LoadedModel, load_model
from scops.formats.gguf.file import read_gguf
from scops.formats.gguf.tokenizer import tokenizer_from_gguf
from scops.inspection.compare import probe_text
from tests.conftest import oracle

FAMILIES = {"llama": "Q4_K_M", "qwen2": "Q5_K_M", "qwen3": "Q6_K"}
TEXT = probe_text()[:3000].strip()
AWKWARD = (
    "He's  paid 1234567.89 for café, 東京 and 🦉.\n\n1. \tx\r\n"
    "   <|im_start|>user\nI'LL go<|im_end|>\n "
)
WINDOW, CHUNKS = 128, 2


@pytest.fixture
def perplexity(logits):
    """Ours, over the tokens that llama-perplexity scores."""

    def measure(model):
        tokens = np.reshape(model.tokenizer.encode(TEXT)[: CHUNKS * WINDOW], (CHUNKS, WINDOW))
        if model.tokenizer.adds_bos:
            tokens[:, 0] = model.tokenizer.bos_id
        scores = np.asarray(jax.nn.log_softmax(logits(model, tokens)))[:, WINDOW // 2 : -1]
        return np.exp(
            -np.take_along_axis(scores, tokens[:, WINDOW // 2 + 1 :, None], axis=2).mean()
        )

    return measure


def untrained(tokenizer, spare_rows=0):
    config = ModelConfig(tokenizer.vocab_size + spare_rows, 64, 1, 2, 1, 32, 96)
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(Transformer(config).initial_variables, jax.random.key(0))["params"]
    params = jax.tree.map(
        lambda leaf: random.normal(leaf.ndim == 1, 0.2, leaf.shape).astype(np.float32), shapes
    )
    return LoadedModel(config, params, tokenizer, "untrained", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_perplexity_are_ours(family, tiny, llama, perplexity, tmp_path):
    model, out = tiny(family), tmp_path / "model.gguf"
    export_model(model, out, quantize="f32")
    assert llama.tokenize(out, AWKWARD + TEXT) == model.tokenizer.encode(AWKWARD + TEXT)
    assert llama.perplexity(out, TEXT, WINDOW, CHUNKS) == pytest.approx(perplexity(model), rel=1e-3)


@pytest.mark.parametrize(
    ("target", "tolerance"), [("f16", 2e-3), ("bf16", 1e-2), ("q8_0", 2e-2), ("q4_k_m", 2e-2)]
)
def test_perplexity_in_each_type_is_ours_on_that_file(
    target, tolerance, tiny, llama, perplexity, tmp_path
):
    """llama.cpp rounds its activations to the weights' type, or to 8 bits."""
    export_model(tiny("llama"), out := tmp_path / "model.gguf", quantize=target)
    assert llama.perplexity(out, TEXT, WINDOW, CHUNKS) == pytest.approx(
        perplexity(load_model(out)), rel=tolerance
    )


@pytest.mark.parametrize(
    "scaling", [RopeScaling("linear", 4.0), RopeScaling("yarn", 4.0, 512)], ids=lambda s: s.type
)
def test_rope_scaling_travels(scaling, tiny, llama, perplexity, tmp_path):
    model = dataclasses.replace(
        tiny("qwen2"), config=dataclasses.replace(tiny("qwen2").config, rope_scaling=scaling)
    )
    export_model(model, out := tmp_path / "model.gguf", quantize="f32")
    assert llama.perplexity(out, TEXT, WINDOW, CHUNKS) == pytest.approx(perplexity(model), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", ("all", "embed_tokens", "lm_head")),
        ("qwen3", ("all",)),
        pytest.param("qwen3.5", ("all",), marks=pytest.mark.slow),
        pytest.param("qwen3.5-moe", ("all",), marks=pytest.mark.slow),
        pytest.param("qwen3-moe", ("experts",), marks=pytest.mark.slow),
    ],
)
def test_an_adapter_acts_the_same_merged_and_apart(
    family, targets, tiny, adapted, llama, perplexity, tmp_path
):
    model = adapted(tiny(family), targets=targets)
    base, adapter, merged = (tmp_path / f"{name}.gguf" for name in ("base", "adapter", "merged"))
    export_model(tiny(family), base, quantize="f32")
    export_model(model, adapter, adapter_only=True)
    export_model(model, merged, quantize="f32")
    expected = pytest.approx(perplexity(model), rel=1e-3)
    assert perplexity(tiny(family)) != expected
    assert llama.perplexity(base, TEXT, WINDOW, CHUNKS, "--lora", adapter) == expected
    assert llama.perplexity(merged, TEXT, WINDOW, CHUNKS) == expected
    assert perplexity(load_model(base, adapter=adapter)) == expected


@pytest.mark.parametrize(("family", "mix"), FAMILIES.items())
def test_the_file_matches_the_one_from_llama_cpps_own_tools(family, mix, shared, tmp_path):
    export_model(load_model(shared / "models" / family), tmp_path / "model.gguf", quantize=mix)
    ours = read_gguf(tmp_path / "model.gguf")
    theirs = read_gguf(shared / "models" / f"{family}-{mix}.gguf")
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in theirs.tensors.items():
        assert (ours.tensors[name].kind, ours.tensors[name].shape) == (tensor.kind, tensor.shape)
        error = np.linalg.norm(ours.tensors[name].dense() - tensor.dense()) / np.linalg.norm(
            tensor.dense()
        )
        assert error < (1e-6 if tensor.kind == "F32" else 0.12), (
            name
        )  # Two roundings of the same weights.
    vocabulary = ("model", "pre", "tokens", "token_type", "merges", "eos_token_id")
    for key in (
        "general.file_type",
        "tokenizer.chat_template",
        *(f"tokenizer.ggml.{key}" for key in vocabulary),
    ):
        assert np.array_equal(ours.metadata[key], theirs.metadata[key]), key


def test_a_vocabulary_trained_here_exports_with_its_spare_rows(llama, perplexity, tmp_path):
    (tmp_path / "corpus.txt").write_text(probe_text())
    data = DataConfig(train=str(tmp_path / "corpus.txt"), cache=str(tmp_path / "cache"))
    model = untrained(train_tokenizer(data, 400), spare_rows=7)
    export_model(model, out := tmp_path / "model.gguf", quantize="f32")
    assert llama.tokenize(out, AWKWARD + TEXT) == model.tokenizer.encode(AWKWARD + TEXT)
    assert llama.perplexity(out, TEXT, WINDOW, CHUNKS) == pytest.approx(perplexity(model), rel=1e-3)


def test_sentencepiece_scores_are_recovered_from_merges(llama, tmp_path):
    sentencepiece, trained = oracle("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(probe_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    processor, kinds = (
        sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()),
        gguf.TokenType,
    )
    vocabulary = {
        "model": "llama",
        "tokens": [processor.id_to_piece(index) for index in range(600)],
        "scores": np.array([processor.get_score(index) for index in range(600)]),
        "token_type": np.repeat(
            [kinds.UNKNOWN, kinds.CONTROL, kinds.BYTE, kinds.NORMAL], [1, 2, 256, 341]
        ),
    }
    tokenizer = tokenizer_from_gguf(
        {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    )
    export_model(untrained(tokenizer), out := tmp_path / "model.gguf")
    assert llama.tokenize(out, AWKWARD + TEXT) == processor.encode(AWKWARD + TEXT, add_bos=True)
    written = read_gguf(out).metadata
    assert all(
        np.array_equal(written[f"tokenizer.ggml.{key}"], vocabulary[key])
        for key in ("tokens", "token_type")
    )


def test_llama_cpp_knows_every_stop_id(tiny, llama, tmp_path):
    tokenizer = dataclasses.replace(tiny("qwen2").tokenizer, stop_ids=(300, 301))
    export_model(
        dataclasses.replace(tiny("qwen2"), tokenizer=tokenizer), out := tmp_path / "model.gguf"
    )
    log = llama.run("tokenize", out, "a").stderr.decode(errors="replace")
    assert all(f"EOG token             = {stop} " in log for stop in tokenizer.stop_ids)


def test_a_tokenizer_without_a_bos_gets_none_from_llama_cpp(tiny, llama, tmp_path):
    """As Qwen's. llama.cpp then takes token 11 for the BOS, and must never put it in."""
    tokenizer = dataclasses.replace(tiny("qwen2").tokenizer, bos_id=None)
    export_model(
        dataclasses.replace(tiny("qwen2"), tokenizer=tokenizer), out := tmp_path / "model.gguf"
    )
    assert llama.tokenize(out, AWKWARD) == tokenizer.encode(AWKWARD)
