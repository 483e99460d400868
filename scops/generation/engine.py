"""Generation on token ids: a prefill, then a decode loop that the host never holds up."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from model import KVCache, Transformer
from pallas_ops.quantized import is_packed
from scops.errors import UserError
from scops.generation.sampling import NOT_FINITE, Sampler, Sampling, next_tokens
from scops.runtime import CUBLAS_ONLY, host_memory

logger = logging.getLogger(__name__)

SHORTEST_PREFILL = 64
SMALLEST_CACHE = 512


@dataclass(frozen=True, eq=False)
class Engine:
    """A model that generates. `vocab_size` keeps it off the spare rows that pad many models' embeddings."""

    model: Transformer
    variables: Mapping[str, Any]
    vocab_size: int | None = None

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        *,
        max_tokens: int,
        stop_ids: Collection[int] = (),
    ) -> Iterator[list[list[int]]]:
        """Continue the prompts as one batch, and yield each row's new ids as they come: one, then several at a time.

        A row ends with a stop id, after `max_tokens`, or when it fills the model's context.
        """
        room = [self.room_after(prompt, max_tokens) for prompt in prompts]
        if not prompts:
            return
        for chunk in self._chunks(prompts, sampling, max(room)):
            fresh = []
            for row, ids in enumerate(np.asarray(chunk)[: len(prompts)].tolist()):
                ids = ids[: room[row]]
                stop = next(
                    (index + 1 for index, token in enumerate(ids) if token in stop_ids), None
                )
                room[row] = 0 if stop else room[row] - len(ids)
                fresh.append(ids[:stop])
            if any(NOT_FINITE in ids for ids in fresh):
                cause = (
                    "float16 overflowed; try bfloat16"
                    if self.model.dtype == jnp.float16
                    else "check its weights"
                )
                raise UserError(
                    f"the model's logits are not finite, so no token can be chosen: {cause}"
                )
            yield fresh
            if not any(room):
                return

    @cached_property
    def ready(self) -> Mapping[str, Any]:
        """The variables. A CPU has no kernel for packed weights, so there they are expanded once, if they fit."""
        packed = [leaf for leaf in jax.tree.leaves(self.variables, is_packed) if is_packed(leaf)]
        if not packed or jax.default_backend() != "cpu":
            return self.variables
        size = (
            sum(math.prod(weight.shape) for weight in packed) * jnp.dtype(self.model.dtype).itemsize
        )
        if size > host_memory() // 2:
            logger.warning(
                "Expanded, the weights would take %.1f GiB. They stay packed, which is slow.",
                size / 2**30,
            )
            return self.variables
        logger.info(
            "Expanding the quantized weights to %.0f MiB, which is faster on a CPU.", size / 2**20
        )
        return jax.tree.map(
            lambda leaf: leaf.dequantize(self.model.dtype) if is_packed(leaf) else leaf,
            self.variables,
            is_leaf=is_packed,
        )

    def room_after(self, prompt: Sequence[int], max_tokens: int) -> int:
        """How many tokens may follow the prompt. It is checked here, because JAX clamps a bad index silently."""
        config = self.model.config
        if max_tokens < 1:
            raise UserError(f"the most tokens to generate must be 1 or more, not {max_tokens}")
        if len(prompt) == 0:
            raise UserError("the prompt is empty, so there is nothing to continue")
        if len(prompt) >= config.max_length:
            raise UserError(
                f"a prompt of {len(prompt)} tokens fills the model's context of {config.max_length}"
            )
        if strays := [token for token in prompt if not 0 <= token < config.vocab_size]:
            raise UserError(
                f"the token id {strays[0]} is outside the model's vocabulary of {config.vocab_size}"
            )
        return min(max_tokens, config.max_length - len(prompt))

    def _chunks(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, count: int
    ) -> Iterator[jax.Array]:
        """At least `count` tokens for every row, in arrays [rows, steps]."""
        steps = steps_per_call()
        calls = -(-(count - 1) // steps)
        padded, lengths = _padded(prompts)
        capacity = bucket(int(lengths.max()) + calls * steps, SMALLEST_CACHE)
        sampler = Sampler.of(sampling, len(padded))

        logits, cache = _prefill(self.model, capacity, self.ready, padded, lengths)
        chunk = _first_tokens(self.vocab_size, logits, cache.lengths, sampler)
        yield chunk  # before the decode loop, which may still have to compile
        last = chunk[:, 0]
        for call in range(calls):
            previous = chunk
            chunk, last, cache = decode_steps(
                self.model, self.vocab_size, steps, self.ready, last, cache, sampler
            )
            if call:
                yield previous  # The host reads these while the device makes the next.
        if calls:
            yield chunk


def steps_per_call() -> int:
    """A GPU needs many to hide the launch. On a CPU they would only make the stream jerky."""
    return 4 if jax.default_backend() == "cpu" else 16


def bucket(size: int, smallest: int) -> int:
    """Round up to one of few sizes, since each compiles anew: powers of two, and from 768 their midpoints too."""
    power = 1 << (max(size, smallest) - 1).bit_length()
    midpoint = power * 3 // 4
    return midpoint if midpoint >= max(size, smallest, 768) else power


def _padded(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as a bucketed array, and their lengths. A spare row is a prompt of one token."""
    shape = bucket(len(prompts), 1), bucket(max(map(len, prompts)), SHORTEST_PREFILL)
    tokens, lengths = np.zeros(shape, np.int32), np.ones(shape[0], np.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)], lengths[row] = prompt, len(prompt)
    return tokens, lengths


@partial(jax.jit, static_argnames=("model", "capacity"), compiler_options=CUBLAS_ONLY)
def _prefill(
    model: Transformer, capacity: int, variables: Any, tokens: jax.Array, lengths: jax.Array
) -> Any:
    cache = KVCache.empty(model.config, len(tokens), capacity, model.dtype)
    return model.apply(variables, tokens, lengths, cache, method="prefill")


@partial(jax.jit, static_argnames="vocab_size")
def _first_tokens(
    vocab_size: int | None, logits: jax.Array, lengths: jax.Array, sampler: Sampler | None
) -> jax.Array:
    return next_tokens(logits[:, :vocab_size], lengths, sampler)[:, None]


@partial(jax.jit, static_argnames=("model", "vocab_size", "steps"), donate_argnames="cache")
def decode_steps(
    model: Transformer,
    vocab_size: int | None,
    steps: int,
    variables: Any,
    last: jax.Array,
    cache: KVCache,
    sampler: Sampler | None,
) -> tuple[jax.Array, jax.Array, KVCache]:
    """A fixed number of steps with no branch, which a GPU replays as a graph. Rows that have ended run on."""
    decode: Any = partial(model.apply, method="decode")

    def step(index: jax.Array, state: Any) -> Any:
        chunk, last, cache = state
        logits, cache = decode(
            variables, jnp.maximum(last, 0), cache
        )  # NOT_FINITE is no id to look up.
        last = next_tokens(logits[:, :vocab_size], cache.lengths, sampler)
        return jnp.where(jnp.arange(steps) == index, last[:, None], chunk), last, cache

    return jax.lax.fori_loop(
        0, steps, step, (jnp.zeros((len(last), steps), jnp.int32), last, cache)
    )
