"""Choosing the next token, on the device.

Each row has its own settings, as arrays, so that changing one compiles nothing. A feature that is
None is left out of the program, and one that no row of the batch uses is skipped.

Top-k and top-p each keep the tokens down to some depth below the likeliest one. Two histograms find
that depth: a coarse one, and a fine one inside its deciding bin. So nothing is sorted and no loop
depends on the data, and the GPU can replay it all as one graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scops.generation.row import MOST_LOGPROBS, NOT_FINITE, Row
from scops.generation.sampling import Sampling

_BINS = 4096
_DEEPEST = 32.0  # nats; a float32 draw cannot reach a token this far below the likeliest
_LEVELS_PER_NAT = _BINS**2 / _DEEPEST  # Probabilities within two parts in a million may tie.
_TOP_AT_ONCE = 10  # Past 16, XLA sorts the whole vocabulary.


class Draws(NamedTuple):
    temperature: Any  # 0 is greedy
    top_k: Any
    top_p: Any
    min_p: Any
    seed: Any

    @classmethod
    def of(cls, samplings: Sequence[Sampling]) -> "Draws":
        # Infinity turns a filter off, however the sums that it is compared with are rounded.
        settings = [
            (
                one.temperature and min(max(one.temperature, 1e-30), 1e30),
                one.top_k if 0 < one.top_k < 2**24 else math.inf,
                one.top_p if one.top_p < 1 else math.inf,
                one.min_p,
            )
            for one in samplings
        ]
        seeds = np.array([one.seed % 2**32 for one in samplings], np.uint32)
        return cls(*np.array(settings, np.float32).T, seeds)  # type: ignore[call-arg]


class Penalties(NamedTuple):
    is_on: Any
    repetition: Any
    presence: Any
    frequency: Any

    @classmethod
    def of(cls, samplings: Sequence[Sampling]) -> "Penalties":
        settings = [
            (one.adjusts, one.repetition_penalty, one.presence_penalty, one.frequency_penalty)
            for one in samplings
        ]
        return cls(*np.array(settings, np.float32).T[:, :, None])


class History(NamedTuple):
    """What penalties need of a row. Both are [seats, vocabulary], and right only where `is_on`."""

    counts: Any  # twice a token's count in the reply, and one more if it is in the prompt
    bias: Any

    @classmethod
    def of(cls, row: Row, vocabulary: int) -> "History":
        counts = np.zeros(vocabulary, np.int32)
        counts[[token for token in row.prompt if token < vocabulary]] = 1
        np.add.at(counts, row.ids, 2)
        bias = np.zeros(vocabulary, np.float32)
        bias[list(row.sampling.logit_bias)] = list(row.sampling.logit_bias.values())
        return cls(counts, bias)

    def after(self, seats: jax.Array, tokens: jax.Array) -> "History":
        """A negative token counts for nothing."""
        counts = self.counts.at[seats, tokens].add(2, mode="drop", wrap_negative_indices=False)
        return self._replace(counts=counts)

    def of_seats(self, seats: jax.Array | None, pending: jax.Array | None) -> "History":
        """A row for each seat, with its `pending` tokens [seats, any] counted too."""
        own = History(self.counts[seats], self.bias[seats])
        return own if pending is None else own.after(jnp.arange(len(pending))[:, None], pending)


class Likelihoods(NamedTuple):
    chosen: Any
    top: Any  # [..., MOST_LOGPROBS]
    top_ids: Any


class Recording(NamedTuple):
    count: Any  # of the likeliest tokens; -1 records nothing
    temperature: Any

    def of(self, logits: jax.Array, tokens: jax.Array, vocab_size: int | None) -> Likelihoods:
        def record() -> Likelihoods:
            scaled = logits / self.temperature[:, None]
            return likelihoods(scaled, tokens, vocab_size, wants_top=(self.count > 0).any())

        with jax.named_scope("sampling"):
            return _or_zeros((self.count >= 0).any(), record)


class Sampler(NamedTuple):
    draws: Draws | None = None
    penalties: Penalties | None = None
    recording: Recording | None = None
    allowed: Any = None  # [rows, words]: a bit for each token

    def repeated(self, times: int) -> "Sampler":
        """For so many places of each row."""
        repeated: Sampler = jax.tree.map(lambda array: array.repeat(times, axis=0), self)
        return repeated


@jax.named_scope("sampling")  # `scops profile` goes by this name.
def next_tokens(
    logits: jax.Array,
    positions: jax.Array,
    sampler: Sampler,
    history: History | None = None,
    seats: jax.Array | None = None,
    pending: jax.Array | None = None,
) -> jax.Array:
    """A token, or NOT_FINITE, for each row. A draw depends only on its seed and position."""
    draws, penalties, _, allowed = sampler
    scores = logits
    if penalties and history:
        scores = jax.lax.cond(
            penalties.is_on.any(),
            lambda: _penalized(logits, penalties, history.of_seats(seats, pending)),
            lambda: logits,
        )
    if allowed is not None:
        bits = (allowed[:, :, None] >> jnp.arange(32) & 1).reshape(len(scores), -1)
        scores = jnp.where(bits[:, : scores.shape[1]], scores, -jnp.inf)
    if scores is logits and not draws:
        return _greedy(logits)
    tokens = scores.argmax(axis=-1)
    if draws:
        drawn = _or_zeros(draws.temperature.any(), lambda: _draw(scores, positions, draws))
        tokens = jnp.where(draws.temperature > 0, drawn, tokens)
    return jnp.where(jnp.isfinite(logits.max(axis=-1)), tokens, NOT_FINITE)


def likelihoods(
    logits: jax.Array, tokens: jax.Array, vocab_size: int | None, wants_top: jax.Array | bool
) -> Likelihoods:
    """Log-probabilities over all the logits, as in training. Only real tokens are listed."""
    log_probs = jax.nn.log_softmax(logits)
    rows = jnp.arange(len(logits))

    def likeliest() -> tuple[jax.Array, jax.Array]:
        left = log_probs[:, :vocab_size]
        found = []
        for _ in range(0, MOST_LOGPROBS, _TOP_AT_ONCE):
            values, ids = jax.lax.top_k(left, min(_TOP_AT_ONCE, left.shape[1]))
            left = left.at[rows[:, None], ids].set(-jnp.inf)
            found.append((values, ids))
        return jax.tree.map(lambda *parts: jnp.hstack(parts), *found)

    return Likelihoods(log_probs[rows, tokens], *_or_zeros(wants_top, likeliest))


def filtered(logits: jax.Array, draws: Draws) -> jax.Array:
    """A row's log-probabilities less their maximum, and -inf for the tokens that are dropped."""
    depths = (logits.max() - logits) / draws.temperature
    weights = jnp.exp(-depths)
    # The deepest tokens fall in no bin: in a shared last one, their atomic adds would queue up.
    levels = (jnp.minimum(depths, 2 * _DEEPEST) * _LEVELS_PER_NAT).astype(jnp.int32)

    in_top_k = levels <= _level_that_reaches(draws.top_k, levels, jnp.ones_like(weights))
    weights = jnp.where(in_top_k, weights, 0)
    in_top_p = levels <= _level_that_reaches(draws.top_p * weights.sum(), levels, weights)
    return jnp.where(in_top_k & in_top_p & (weights >= draws.min_p), -depths, -jnp.inf)


def _greedy(logits: jax.Array) -> jax.Array:
    """`argmax` or NOT_FINITE, by a reduction that leaves no kernel to run after it.

    It is for plain logits alone: it would take a row that a mask leaves empty for one not finite.
    """

    def better(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        is_left = (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))
        return jnp.where(is_left, left[0], right[0]), jnp.where(is_left, left[1], right[1])

    tokens = jnp.where(jnp.isfinite(logits), jnp.arange(logits.shape[1]), NOT_FINITE)
    scores = jnp.where(jnp.isnan(logits), jnp.inf, logits)
    worst = np.array(-np.inf, scores.dtype), np.array(NOT_FINITE, tokens.dtype)
    best: jax.Array = jax.lax.reduce((scores, tokens), worst, better, (1,))[1]
    return best


def _draw(logits: jax.Array, positions: jax.Array, draws: Draws) -> jax.Array:
    """The largest of the scores with Gumbel noise is a draw from their distribution."""
    is_filtered = (draws.top_k < math.inf) | (draws.top_p < math.inf) | (draws.min_p > 0)
    is_any_filtered = (is_filtered & (draws.temperature > 0)).any()
    draws = draws._replace(temperature=jnp.where(draws.temperature > 0, draws.temperature, 1))
    scores = jax.lax.cond(
        is_any_filtered,
        lambda: jax.vmap(filtered)(logits, draws),
        lambda: (logits - logits.max(axis=-1, keepdims=True)) / draws.temperature[:, None],
    )

    def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), position)
        return jax.random.gumbel(key, logits.shape[1:])

    return (scores + jax.vmap(noise)(draws.seed, positions)).argmax(axis=-1)


def _penalized(logits: jax.Array, penalties: Penalties, history: History) -> jax.Array:
    weakened = jnp.where(logits > 0, logits / penalties.repetition, logits * penalties.repetition)
    in_reply = history.counts // 2
    taken = in_reply * penalties.frequency + (in_reply > 0) * penalties.presence
    adjusted = jnp.where(history.counts > 0, weakened, logits) - taken + history.bias
    return jnp.where(penalties.is_on, adjusted, logits)


def _or_zeros[T](is_wanted: jax.Array | bool, compute: Callable[[], T]) -> T:
    def zeros() -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))

    return jax.lax.cond(is_wanted, compute, zeros)


def _level_that_reaches(goal: jax.Array, levels: jax.Array, weights: jax.Array) -> jax.Array:
    """The first level down to which the weights add up to `goal`, or else one past the last."""

    def totals(bins: jax.Array) -> jax.Array:
        return (
            jnp.zeros(_BINS)
            .at[bins]
            .add(weights, mode="drop", wrap_negative_indices=False)
            .cumsum()
        )

    coarse = totals(levels // _BINS)
    start = (coarse < goal).sum() * _BINS
    fine = totals(levels - start) + jnp.where(coarse < goal, coarse, 0).max()
    return start + (fine < goal).sum()
