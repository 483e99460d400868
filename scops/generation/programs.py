"""What the device runs: a prefill, some steps of decoding, and the scoring of a prompt's block."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from model import Transformer
from model.lora import RANKS, own_ranks
from model.mixers import Blocks
from scops.generation.sampler import History, Likelihoods, Sampler, likelihoods, next_tokens
from scops.generation.speculation.drafter import Drafter, Pools, Target
from scops.runtime import CUBLAS_ONLY

# To merge two products, XLA would first copy their weights together.
FOR_PREFILL = CUBLAS_ONLY | {"xla_gpu_dot_merger_threshold_mb": 0}
# Kernels that do not depend on each other, such as an adapter's and its base's, run side by side.
FOR_DECODE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

MOST_DRAFTING_ROWS = 8  # More keep the device busy without drafts.


class Setup(NamedTuple):
    model: Transformer
    vocab_size: int | None  # Many embeddings have more rows than there are tokens.
    drafter: Drafter | None = None

    @property
    def vocabulary(self) -> int:
        rows = self.model.config.vocab_size
        return min(self.vocab_size or rows, rows)

    def target(self, variables: Any, batch: "Batch") -> Target:
        own = adapted(variables, batch.ranks)
        return Target(self.model, own, self.vocabulary, batch.sampler.draws)


class Memory(NamedTuple):
    """What stays on the device between calls. Each running row has a seat."""

    layers: tuple[Any, ...]  # each mixer's pool
    last: jax.Array  # [seats]: the token to feed next, which the host need not know yet
    history: History | None
    draft: Pools = ()  # the drafter's
    lengths: jax.Array | None = None  # [seats], with a drafter: the host knows only their bounds

    def starts_of(self, batch: "Batch") -> jax.Array:
        """Where each row goes on decoding."""
        if self.lengths is None:
            return batch.blocks.starts
        return self.lengths[batch.seats] * batch.blocks.counts  # Padding starts at 0.

    def after(self, seats: jax.Array, last: jax.Array, ends: jax.Array) -> "Memory":
        lengths = None if self.lengths is None else self.lengths.at[seats].set(ends)
        return self._replace(last=self.last.at[seats].set(last), lengths=lengths)


class Batch(NamedTuple):
    blocks: Blocks
    seats: jax.Array
    ranks: jax.Array | None  # [blocks, 1, rank]: those of each one's adapter
    sampler: Sampler


class Sampled(NamedTuple):
    """Each array is [steps, blocks, ...]."""

    tokens: jax.Array
    likelihoods: Likelihoods | None
    is_kept: jax.Array | None = None  # in rounds, which have a step for each place
    is_guessed: jax.Array | None = None  # in plain steps: whether the drafter would have been right


@partial(jax.jit, static_argnames="setup", donate_argnames="memory", compiler_options=FOR_PREFILL)
def prefill(
    setup: Setup, variables: Any, memory: Memory, batch: Batch, tokens: jax.Array
) -> tuple[Memory, Sampled, jax.Array]:
    """Sample after each block. Also returns the final states, for `score`."""
    memory, sampled, hidden = _step(setup, variables, memory, batch, tokens)
    blocks = batch.blocks
    if setup.drafter:
        target = setup.target(variables, batch)
        pools, _ = setup.drafter.follow(target, memory.draft, blocks, tokens, hidden)
        memory = memory._replace(draft=pools)
    memory = memory.after(batch.seats, sampled.tokens, blocks.starts + blocks.counts)
    return memory, jax.tree.map(lambda array: array[None], sampled), hidden


@partial(
    jax.jit,
    static_argnames=("setup", "steps"),
    donate_argnames="memory",
    compiler_options=FOR_DECODE,
)
def decode_steps(
    setup: Setup, steps: int, variables: Any, memory: Memory, batch: Batch
) -> tuple[Memory, Sampled]:
    """A GPU replays each step as a graph. Rows that have ended run on."""

    def step(carry: tuple[Memory, jax.Array, jax.Array], _: Any) -> Any:
        memory, last, starts = carry
        now = batch._replace(blocks=batch.blocks._replace(starts=starts))
        tokens = jnp.maximum(last, 0)[:, None]  # NOT_FINITE is no id.
        memory, sampled, hidden = _step(setup, variables, memory, now, tokens)
        fed = (tokens[:, 0], hidden[:, 0]) if setup.drafter else ()
        # The token before is what it stores, for which the step's end need not wait.
        stored = sampled._replace(tokens=last)
        return (memory, sampled.tokens, starts + batch.blocks.counts), (stored, fed)

    starts = memory.starts_of(batch)
    first = memory, memory.last[batch.seats], starts
    (memory, last, ends), (sampled, fed) = jax.lax.scan(step, first, length=steps)
    sampled = sampled._replace(tokens=jnp.concatenate([sampled.tokens[1:], last[None]]))
    if setup.drafter:  # It catches up in one pass, which also shows when to draft again.
        blocks = batch.blocks._replace(starts=starts, counts=ends - starts)
        tokens, hidden = (array.swapaxes(0, 1) for array in fed)
        target = setup.target(variables, batch)
        pools, guesses = setup.drafter.follow(target, memory.draft, blocks, tokens, hidden)
        memory = memory._replace(draft=pools)
        if len(starts) <= MOST_DRAFTING_ROWS and batch.sampler.allowed is None:
            sampled = sampled._replace(is_guessed=sampled.tokens == guesses().T)
    return memory.after(batch.seats, last, ends), sampled


@partial(jax.jit, static_argnames="setup", compiler_options=CUBLAS_ONLY)
def score(
    setup: Setup,
    variables: Any,
    hidden: jax.Array,
    ranks: jax.Array | None,
    targets: jax.Array,
    temperature: jax.Array,
) -> Likelihoods:
    """Of the tokens that follow one block's, from its final states [1, length, width]."""
    logits: Any = setup.model.apply(adapted(variables, ranks), hidden, method="logits")
    return likelihoods(logits[0] / temperature, targets, setup.vocab_size, wants_top=True)


@jax.jit
def block_of(hidden: jax.Array, index: jax.Array) -> jax.Array:
    return hidden[index][None]


@partial(jax.jit, donate_argnames="history")
def seat_history(history: History, seat: jax.Array, own: History) -> History:
    return jax.tree.map(lambda table, row: table.at[seat].set(row), history, own)


def adapted(variables: Any, ranks: jax.Array | None) -> Any:
    return variables if ranks is None else {**variables, RANKS: own_ranks(variables["lora"], ranks)}


def _step(
    setup: Setup, variables: Any, memory: Memory, batch: Batch, tokens: jax.Array
) -> tuple[Memory, Sampled, jax.Array]:
    apply: Any = partial(setup.model.apply, adapted(variables, batch.ranks))
    blocks, sampler = batch.blocks, batch.sampler
    hidden, layers = apply(tokens, blocks, memory.layers, method="extend")
    last = hidden
    if tokens.shape[1] > 1:
        last = hidden[jnp.arange(len(tokens)), blocks.counts - 1][:, None]
    logits = apply(last, method="logits")[:, 0]

    positions = blocks.starts + blocks.counts
    history = memory.history
    chosen = next_tokens(logits[:, : setup.vocab_size], positions, sampler, history, batch.seats)
    recorded = sampler.recording and sampler.recording.of(logits, chosen, setup.vocab_size)
    history = history and history.after(batch.seats, chosen)
    return memory._replace(layers=layers, history=history), Sampled(chosen, recorded), hidden
