"""The engine on a GPU, against one float32 pass through the references."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import path_aware_map, unflatten_dict

import scops
from model import DeltaRuleConfig, LoraConfig, ModelConfig, Transformer
from model.mtp import PredictionBlock, block_config, block_shapes
from pallas_ops import QuantizedWeight
from scops.formats.quantize import quantize_matrix
from scops.generation import Engine, Sampling
from scops.generation.adapters import Adapter
from scops.generation.batching import Shape
from scops.generation.engine import SAMPLING
from scops.generation.programs import Setup
from scops.generation.row import Row
from scops.generation.runner import Runner
from scops.generation.scheduler import Capacity
from scops.generation.speculation.drafter import DRAFT, Draft
from scops.generation.speculation.networks import Mtp, SmallerModel
from scops.generation.speculation.ngram import Ngram
from scops.generation.speculation.rounds import decode_rounds

HYBRID = ModelConfig(
    *(512, 256, 3, 4, 2, 64, 512),
    mixers=("delta_rule", "window", "attention"),
    sliding_window=70,
    delta_rule=DeltaRuleConfig(1, 2),
)
TOPICS = "owls tides bread glass rivers chess bees maps rain salt iron sleep"
QUESTIONS = [f"{ask} {topic}." for topic in TOPICS.split() for ask in ("Explain", "Rhyme about")]


def in_float32(model, variables, sequences):
    """The log-probabilities after each token."""
    tokens = np.zeros((len(sequences), max(map(len, sequences))), np.int32)
    for row, ids in zip(tokens, sequences, strict=True):
        row[: len(ids)] = ids
    logits = jax.jit(model.clone(dtype=jnp.float32, kernels="xla").apply)(variables, tokens)
    return np.asarray(jax.nn.log_softmax(logits))


def random_weights(model, collection, scale):
    def draw(path, leaf):
        if path[-1] == "A_log":
            return np.full(leaf.shape, -4, np.float32)  # A wrong state would be seen much later.
        weight = rng.normal(leaf.ndim == 1, scale, leaf.shape).astype(np.float32)
        if collection == "lora" or leaf.ndim == 1 or leaf.shape[1] % 256:
            return weight
        return QuantizedWeight.from_ggml(quantize_matrix(weight, "Q4_K"), "Q4_K", leaf.shape)

    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.initial_variables, jax.random.key(0))
    return path_aware_map(draw, shapes[collection])


@pytest.mark.parametrize("kernels", ["pallas", "portable"])
def test_a_batch_of_every_mixer_with_an_adapter_and_shared_prefixes(gpu, kernels):
    model, lora = Transformer(HYBRID, jnp.float16, kernels), LoraConfig(8)
    adapted = model.clone(lora=lora)
    base = {"params": random_weights(model, "params", 0.05)}
    adapter = random_weights(adapted, "lora", 0.05)
    engine = Engine(model, base, adapters={"tuned": Adapter(lora, adapter)})
    rng = np.random.default_rng(0)
    shared = rng.integers(512, size=130).tolist()
    rows = [
        Row(shared[: n % 3 * 65] + rng.integers(512, size=1 + 7 * n).tolist(), 40, logprobs=0)
        for n in range(20)
    ]
    rows += [dataclasses.replace(row, adapter="tuned", ids=[], token_logprobs=[]) for row in rows]
    list(engine.run(rows))
    assert any(row.cached_tokens for row in rows)

    for own, *reference in (rows[:20], model, base), (rows[20:], adapted, base | {"lora": adapter}):
        exact = in_float32(*reference, [row.prompt + row.ids for row in own])
        for row, log_probs in zip(own, exact, strict=True):
            expected = log_probs[np.arange(len(row.prompt), row.length) - 1, row.ids]
            np.testing.assert_allclose(
                [one.chosen for one in row.token_logprobs], expected, atol=0.02
            )


def draft_of(kind, model, variables):
    if kind == "ngram":
        return Draft(Ngram(), backs_off=False)
    if kind == "model":
        return Draft(SmallerModel(model), variables, backs_off=False)
    block = PredictionBlock(block_config(model.config), model.dtype, model.kernels)
    rng = np.random.default_rng(0)
    params = {
        path: rng.normal(len(shape) == 1, 0.05, shape).astype(np.float32)
        for path, shape in block_shapes(block.config).items()
    }
    return Draft(Mtp(block), {"params": unflatten_dict(params)}, backs_off=False)


@pytest.mark.parametrize(
    ("kernels", "kind"),
    [("pallas", "ngram"), ("pallas", "model"), ("pallas", "mtp"), ("triton", "ngram")],
)
def test_drafts_through_every_mixer(gpu, kernels, kind):
    model = Transformer(HYBRID, jnp.float16, kernels)
    variables = {"params": random_weights(model, "params", 0.05)}
    engine = Engine(model, variables, draft=draft_of(kind, model, variables))
    rng = np.random.default_rng(0)
    few = Sampling(1.0, logit_bias=dict.fromkeys(range(3), 20.0))  # so that ngram often hits
    sampling = few if kind == "ngram" else Sampling(1.0)
    rows = [
        Row(rng.integers(512, size=length).tolist(), 100, sampling=sampling, logprobs=0)
        for length in (100, 1, 60)
    ]
    list(engine.run(rows))
    usage = engine.usage
    assert usage.accepted > {"ngram": 0.02, "model": 0.9, "mtp": 0.1}[kind] * usage.drafted

    exact = in_float32(model, variables, [row.prompt + row.ids for row in rows])
    for row, log_probs in zip(rows, exact, strict=True):
        expected = log_probs[np.arange(len(row.prompt), row.length) - 1, row.ids]
        np.testing.assert_allclose([one.chosen for one in row.token_logprobs], expected, atol=0.02)


@pytest.mark.slow
def test_rounds_lower_for_a_gpu():
    model = Transformer(HYBRID, jnp.bfloat16, "pallas")
    variables = {"params": random_weights(model, "params", 0.05)}
    draft = draft_of("mtp", model, variables)
    capacity = Capacity(1, 512, {0: 8, 70: 8}, 2)
    runner = Runner(Setup(model, None, draft.drafter), capacity, SAMPLING, None)
    arguments = jax.eval_shape(runner._empty_memory), *runner._inputs(Shape(1, 8, drafts=3), [])
    weights = variables | {DRAFT: draft.variables}
    traced = decode_rounds.trace(runner.setup, 8, 3, weights, *arguments)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def shortfalls(model):
    """For each greedy reply, by how much each token trails float32's likeliest."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    replies = model.complete(chats, max_tokens=48) + model.complete(chats[:1], max_tokens=48)
    sequences = [reply.prompt_ids + reply.ids for reply in replies]
    exact = in_float32(model.transformer, model.variables, sequences)
    return [
        [row.max() - row[token] for row, token in zip(after, reply.ids, strict=False)]
        for reply, log_probs in zip(replies, exact, strict=True)
        for after in [log_probs[len(reply.prompt_ids) - 1 :]]
    ]


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_smollm2_gives_float32s_greedy_replies_but_for_near_ties(gpu, smollm2, draft):
    model = scops.load(smollm2, quantize="q4_k_m", kernels="pallas", draft=draft)
    assert max(map(max, shortfalls(model))) < 0.5  # A logit near 30 has steps of 1/8 in bfloat16.
