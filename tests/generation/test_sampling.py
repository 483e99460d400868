import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scops.errors import UserError
from scops.generation import Sampling
from scops.generation.row import NOT_FINITE
from scops.generation.sampler import Draws, Sampler, filtered, next_tokens

filter_rows, draw = jax.jit(jax.vmap(filtered)), jax.jit(next_tokens)


def sampler_of(sampling, rows):
    return Sampler(Draws.of([dataclasses.replace(sampling, seed=seed) for seed in range(rows)]))


def probabilities(logits, sampling):
    scores = np.asarray(filter_rows(jnp.array(logits[None]), Draws.of([sampling]))[0], np.float64)
    return np.exp(scores) / np.exp(scores).sum()


def test_a_greedy_row_takes_its_first_best_token_unless_that_is_not_finite():
    inf, nan = np.inf, np.nan
    logits = np.float32([[1, 3, 3], [-inf, -5, -inf], [9, nan, 1], [9, 1, inf], [-inf] * 3])
    tokens = draw(logits, np.zeros(5, np.int32), Sampler())
    assert tokens.tolist() == [1, 1, NOT_FINITE, NOT_FINITE, NOT_FINITE]


def by_sorting(logits, sampling):
    """In float64. Tokens that tie are kept or dropped together."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    ranked = np.sort(weights)[::-1]
    ranked = ranked[ranked >= ranked[: sampling.top_k or None][-1]]
    last = min(np.searchsorted(ranked.cumsum(), sampling.top_p * ranked.sum()), len(ranked) - 1)
    weights[weights < max(ranked[last], sampling.min_p)] = 0
    return weights / weights.sum()


@given(
    st.builds(
        Sampling,
        temperature=st.floats(0.05, 5),
        top_k=st.sampled_from([0, 1, 2, 40, 5000, 10**12]),
        top_p=st.sampled_from([1e-50, 0.1, 0.5, 0.9, 0.99, 1]),
        min_p=st.sampled_from([0, 0.001, 0.1, 1]),
        seed=st.integers(0, 1000),
    ),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_filters_match_a_sort_of_the_vocabulary(sampling, rounding):
    logits = (
        np.random.default_rng(sampling.seed)
        .normal(0, 3, 128_256)
        .astype(rounding)
        .astype(np.float32)
    )
    logits[::97] = -np.inf
    np.testing.assert_allclose(
        probabilities(logits, sampling), by_sorting(logits, sampling), rtol=1e-4, atol=1e-6
    )


def test_filters_combine_as_in_transformers(torch, transformers):
    logits = np.random.default_rng(0).normal(0, 2, 128_256).astype(np.float32)
    for top_k, top_p, min_p in [(50, 0.8, 0.0), (1000, 0.95, 0.02), (100_000, 0.5, 0.0)]:
        warpers = [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
        scores = transformers.LogitsProcessorList(warpers)(
            None, torch.tensor(logits[None]).double()
        )
        ours = probabilities(logits, Sampling(0.7, top_k, top_p, min_p))
        np.testing.assert_allclose(ours, scores.softmax(-1)[0], rtol=1e-4)


@pytest.mark.slow
def test_draws_follow_the_filtered_distribution_across_seeds_and_positions():
    logits, sampling, rows = (
        np.log(np.array([0.05, 0.4, 0.1, 0.3, 0.15], np.float32)),
        Sampling(1.0, top_p=0.8),
        200,
    )
    tiled, sampler = jnp.tile(logits, (rows, 1)), sampler_of(sampling, rows)
    draws = np.concatenate(
        [draw(tiled, np.full(rows, position), sampler) for position in range(50)]
    )
    shares = np.bincount(draws, minlength=5) / len(draws)
    assert shares[0] == shares[2] == 0
    np.testing.assert_allclose(
        shares, by_sorting(logits, sampling), atol=0.015
    )  # three standard errors


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1e-300), Sampling(1.0, top_k=1)])
def test_only_rows_without_a_finite_best_are_marked(sampling):
    logits = jnp.array([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, -1e30, -2e30]])
    assert draw(logits, jnp.zeros(4, int), sampler_of(sampling, 4)).tolist() == [NOT_FINITE] * 3 + [
        1
    ]


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
    ],
)
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(UserError, match=next(iter(setting)).replace("_", "-")):
        Sampling(**setting)
