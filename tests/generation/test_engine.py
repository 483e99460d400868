import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from model import ModelConfig, Transformer
from pallas_ops import QuantizedWeight
from scops.errors import UserError
from scops.generation import Engine, Sampling
from scops.generation.capacity import Sizes, bucket
from scops.generation.row import Row
from scops.generation.runner import Runner

CONFIG = ModelConfig(70_016, 16, 1, 2, 1, 8, 32, max_length=600, tied_embeddings=False)
GREEDY, WARM = Sampling(), Sampling(temperature=1.0, top_p=0.9, seed=3)
SHORT, LONG = [70_000, 3], list(range(5, 55))


@pytest.fixture(scope="module")
def engine():
    model = Transformer(CONFIG)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.initial_variables, jax.random.key(0))
    return Engine(
        model,
        jax.tree.map(lambda leaf: jnp.array(rng.normal(0, 0.5, leaf.shape), leaf.dtype), shapes),
    )


def generate(engine, prompts, sampling=GREEDY, max_tokens=11, **options):
    chunks = list(engine.stream(prompts, sampling, max_tokens=max_tokens, **options))
    return [[token for chunk in chunks for token in chunk[row]] for row in range(len(prompts))]


def assert_greedy(engine, prompt, ids):
    logits = jax.jit(engine.model.apply)(engine.variables, jnp.array([prompt + ids[:-1]]))
    assert np.asarray(logits)[0, len(prompt) - 1 :].argmax(-1).tolist() == ids


def test_greedy_decoding_follows_one_full_pass(engine):
    [ids] = generate(engine, [SHORT])
    assert len(ids) == 11
    assert_greedy(engine, SHORT, ids)


def test_a_row_that_outgrows_the_smallest_cache_ends_with_the_context(engine):
    prompt = list(range(500))
    [ids] = generate(engine, [prompt], max_tokens=10**9)
    assert len(prompt + ids) == CONFIG.max_length
    assert_greedy(engine, prompt, ids)


def test_each_row_of_an_uneven_batch_equals_itself_alone(engine):
    prompts = [SHORT, LONG, SHORT]
    alone = [
        generate(engine, [p], dataclasses.replace(WARM, seed=3 + row))[0]
        for row, p in enumerate(prompts)
    ]
    assert generate(engine, prompts, WARM) == alone
    assert alone[0] != alone[2]


def test_rows_end_at_their_own_stop_ids(engine):
    prompts = [SHORT, LONG, SHORT]
    free = generate(engine, prompts, WARM)
    stopped = generate(engine, prompts, WARM, stop_ids={free[0][0], free[1][6]})
    assert stopped == [free[0][:1], free[1][:7], free[2]]


def test_the_first_token_comes_before_decoding_compiles_and_then_the_device_stays_ahead(
    engine, monkeypatch
):
    calls, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *args: calls.append(args[2]) or launch(*args))
    stream = dataclasses.replace(engine).stream([SHORT], GREEDY, max_tokens=100)
    assert (len(next(stream)[0]), len(calls)) == (1, 1)
    next(stream)
    assert [shape.is_prefill for shape in calls] == [True, False, False]


@pytest.mark.slow
def test_a_prepared_engine_compiles_nothing_whatever_its_rows(engine, caplog):
    engine = dataclasses.replace(engine, vocab_size=100)
    told = []
    engine.prepare(1, tokens=250, scores=True, progress=lambda *counts: told.append(counts))
    assert told == [(done, 3) for done in range(4)]
    with jax.log_compiles():
        for length in range(2, 250, 31):
            sampling = Sampling(length % 3, top_k=length, seed=-length, presence_penalty=length % 2)
            row = Row([length] * length, 9, sampling=sampling, logprobs=length % 4, score_from=1)
            list(engine.run([row]))
            assert (len(row.ids), len(row.prompt_logprobs)) == (9, length - 1)
    assert "ompil" not in caplog.text


def test_two_streams_of_one_engine_may_take_turns(engine):
    alone = [generate(engine, [prompt], WARM)[0] for prompt in (SHORT, LONG)]
    first, second = (engine.stream([prompt], WARM, max_tokens=11) for prompt in (SHORT, LONG))
    chunks = [next(first)], list(second)
    chunks[0].extend(first)
    assert [[token for [ids] in own for token in ids] for own in chunks] == alone


def test_closing_a_stream_frees_its_rows(engine):
    stream = engine.stream([LONG, SHORT], WARM, max_tokens=200)
    next(stream)
    assert engine.usage.free_pages < engine.usage.pages
    stream.close()
    assert engine.is_idle and engine.usage.free_pages == engine.usage.pages


def test_new_weights_forget_the_old_prefixes(engine):
    own, prompt = dataclasses.replace(engine), list(range(100))
    generate(own, [prompt])
    own.set_weights(jax.tree.map(lambda leaf: leaf[::-1], engine.variables))
    assert_greedy(own, prompt, generate(own, [prompt])[0])


def test_the_memory_held_does_not_grow_along_a_reply(engine):
    held = [
        sum(array.nbytes for array in jax.live_arrays())
        for _ in engine.stream([SHORT], WARM, max_tokens=200)
    ]
    assert len(held) > 10 and max(held[2:]) <= held[1]


def test_buckets_are_few_and_hold_their_sizes():
    capacities = {size: bucket(size, 512) for size in range(1, 32769)}
    assert all(size <= capacity and capacity % 128 == 0 for size, capacity in capacities.items())
    assert len(set(capacities.values())) == 13


def test_no_id_is_past_the_tokenizers_vocabulary(engine):
    [ids] = generate(
        dataclasses.replace(engine, vocab_size=9), [SHORT], Sampling(temperature=5.0), max_tokens=60
    )
    assert set(ids) == set(range(9))


@pytest.mark.parametrize("sampling", [GREEDY, WARM])
def test_a_nan_in_mid_stream_is_never_sampled(engine, sampling):
    [ids] = generate(engine, [SHORT], sampling)
    params = engine.variables["params"]
    poisoned = {"weight": params["embed_tokens"]["weight"].at[ids[3]].set(jnp.nan)}
    broken = Engine(engine.model, {"params": params | {"embed_tokens": poisoned}})
    assert generate(broken, [SHORT], sampling, stop_ids={ids[3]}) == [ids[:4]]
    with pytest.raises(UserError, match="not finite"):
        generate(broken, [SHORT], sampling)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([70_016], "70016 is outside"),
        ([-1], "-1 is outside"),
        ([1] * 600, "context of 600"),
    ],
)
def test_a_bad_prompt_is_refused(engine, prompt, message):
    with pytest.raises(UserError, match=message):
        generate(engine, [SHORT, prompt])


@pytest.mark.parametrize("fits", [True, False])
def test_a_cpu_expands_packed_weights_that_fit_in_half_its_memory(fits, monkeypatch, caplog):
    kind = gguf.GGMLQuantizationType.Q8_0
    data = gguf.quantize(np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32), kind)
    packed, dense = (
        QuantizedWeight.from_ggml(data, kind.name, (16, 32)),
        gguf.dequantize(data, kind),
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(
        "scops.generation.expansion.host_memory", lambda: 2 * dense.nbytes - (not fits)
    )
    weight = Engine(Transformer(CONFIG), {"weight": packed}).ready["weight"]
    assert np.array_equal(weight, dense) if fits else isinstance(weight, QuantizedWeight)
    assert ("stay packed" in caplog.text) != fits


def test_rows_end_or_fail_when_memory_has_shrunk_since_the_context_was_measured(
    engine, monkeypatch
):
    engine = Engine(engine.model, engine.variables)
    assert engine.context == 600
    two_pages = 2 * sum(Sizes.of(engine.model).pages.values())
    monkeypatch.setattr("scops.generation.engine.free_memory", lambda *_: two_pages)
    [ids] = generate(engine, [list(range(125))])
    assert len(ids) == 3
    with pytest.raises(UserError, match="200 tokens fill the cache, which now has room for 128"):
        generate(engine, [list(range(200))])
