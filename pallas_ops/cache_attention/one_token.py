"""One stream's next token: RoPE, the cache's write and attention, in one kernel.

Apart, each of those would take longer to launch than to run. A block takes some heads of one group.
Its warpgroups take turns over the keys, which they read straight into registers. A few lanes share
a key, and keep a softmax of their own until the end. A long cache is split among blocks too.
Latency bounds it, and over a long cache memory.

Over a short cache it takes a run of a few tokens too. Each has blocks of its own, which turn all
the run's keys for themselves, and read from the cache only what came before the run. The table of
pages must reach to the run's end, as the engine's does with its spare column.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.softmax import FLOOR, LOG2_E
from pallas_ops.cache_attention.splits import KEYS, split_count
from pallas_ops.formulas import MOST_INTERLEAVED, Interleaved, evaluate, expanded
from pallas_ops.mosaic import Index, Ref, filled, kernel, load, meet, spread, store, tiled, when
from pallas_ops.prefetch import prefetch

SHORT_CACHE = 1536  # keys. Up to here a block for each head is faster than merging splits.
STEP_VALUES = 8192  # of the keys of a warpgroup's step: 32 registers of each thread


class Sums[T](NamedTuple):
    """Of one head's softmax, in base 2, for each set of lanes that share a key."""

    running_max: T
    running_sum: T
    weighted: T


class Token(NamedTuple):
    """Each is an array, a view of memory, or a formula over those."""

    q: Any  # [tokens, heads, dim]
    k: Any
    v: Any
    cos: Any  # [tokens, the pairs that RoPE turns]
    sin: Any

    @classmethod
    def of(cls, *arrays: jax.Array) -> "Token":
        """From blocks of one token each."""
        return jax.tree.map(lambda array: array[:, 0], cls(*map(expanded, arrays)))


def takes_run(tokens: int, keys: jax.Array, pages: jax.Array, window: int | None) -> bool:
    """Each token reads the cache for itself, with no tensor cores, so that must be short."""
    most = min(_keys_at_once(keys.shape[3]), MOST_INTERLEAVED)
    is_short = _longest(keys, pages, window) <= SHORT_CACHE
    return tokens == 1 or (tokens <= most and is_short)


@functools.partial(jax.jit, static_argnames="window")
def attend(
    token: Token,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    starts: jax.Array,
    upcoming: Any = None,
    *,
    window: int | None,
) -> tuple[jax.Array | Interleaved, jax.Array, jax.Array]:
    """The output [heads, dim] or a run's outputs, and the pools with the new keys and values.

    The arrays in `upcoming` are brought into the L2 cache meanwhile, for the next kernel.
    """
    tokens, heads, dim = jax.tree.leaves(token.q)[0].shape
    longest = _longest(keys, pages, window)
    is_short = longest <= SHORT_CACHE
    together = 1 if is_short else math.gcd(heads // keys.shape[1], 4)
    splits = 1 if is_short else max(split_count(heads // together, longest) // 4, 1) * 4
    warpgroups = 4 if together == 1 else 3 if dim <= 128 else 2  # as many as have registers
    step_values = STEP_VALUES
    if tokens > 1:
        together, step_values = math.gcd(heads // keys.shape[1], 2), STEP_VALUES // 2
    shape = (heads, dim) if tokens == 1 else Interleaved.shape_for(tokens, heads * dim)
    like = jax.ShapeDtypeStruct(shape, keys.dtype)
    # Without the barrier XLA may lose the write.
    pools = [jax.new_ref(pool) for pool in lax.optimization_barrier((keys, values))]
    [out] = kernel(
        lambda *arrays, **smem: Block(window, splits, step_values, *arrays, **smem).run(),
        name="cache_attention",
        out_type=[like if is_short else _sums(jax.ShapeDtypeStruct, heads, splits, dim)],
        grid=(heads // together, splits, tokens),
        grid_names=("heads", "splits", "tokens"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        scratch_types={
            "turned": plgpu.SMEM((together + 2 * tokens, dim), jnp.float32),
            "partial": _sums(plgpu.SMEM, together, warpgroups * _keys_at_once(dim), dim),
            "barriers": plgpu.Barrier(num_arrivals=warpgroups, num_barriers=2),
        },
    )(token, pages, starts, jax.tree.leaves(upcoming), *pools)
    if not is_short:
        launch = {"out_type": like, "grid": (heads,), "grid_names": ("heads",)}
        out = kernel(_merge_splits, name="cache_attention_merge", **launch)(out)
    return out if tokens == 1 else Interleaved(out), jax.freeze(pools[0]), jax.freeze(pools[1])


def _longest(keys: jax.Array, pages: jax.Array, window: int | None) -> int:
    return int(min(pages.shape[1] * keys.shape[2], window or math.inf))


def _merge_splits(splits: Sums[Ref], out: Ref) -> None:
    head = lax.axis_index("heads")
    _store_mean(out.at[head], _merged(splits, head))


class Step(NamedTuple):
    """Keys and values in registers, some rows to an array, and which of the rows count."""

    keys: list[jax.Array]
    values: list[jax.Array]
    is_visible: list[jax.Array]


class Block(NamedTuple):
    window: int | None
    splits: int
    step_values: int
    token: Token
    pages: Ref
    starts: Ref
    upcoming: list[Ref]
    keys: Ref
    values: Ref
    out: Any  # [heads, dim], or the sums of several splits, or a run's interleaved slices
    turned: Ref  # its queries, then each token's key and value
    partial: Sums[Ref]
    barriers: Ref

    @property
    def together(self) -> int:
        return self.partial.weighted.shape[0]

    @property
    def tokens(self) -> int:
        return self.starts.shape[0]

    @property
    def heads(self) -> int:
        return jax.tree.leaves(self.token.q)[0].shape[1]

    @property
    def place(self) -> Index:
        """Of this block's token in the run."""
        return lax.axis_index("tokens") if self.tokens > 1 else 0

    @property
    def shape(self) -> tuple[int, int]:
        """Of the keys that a warpgroup reads at once."""
        dim = self.keys.shape[3]
        return _keys_at_once(dim), dim

    @property
    def layout(self) -> Any:
        lanes = min(self.keys.shape[3] // 8, 32)
        return tiled(warps=(4, 1), lanes=(32 // lanes, lanes), vector=8)

    @property
    def step_keys(self) -> int:
        return min(self.step_values // self.shape[1], KEYS)

    @property
    def warpgroups(self) -> int:
        return self.partial.weighted.shape[1] // self.shape[0]

    @property
    def stride(self) -> int:
        """From one turn of a warpgroup to its next."""
        return self.warpgroups * self.splits

    def run(self) -> None:
        me, split = lax.axis_index("warpgroup"), lax.axis_index("splits")
        first_head = lax.axis_index("heads") * self.together
        group = self.heads // self.keys.shape[1]
        kv_head = lax.div(first_head, group)
        position = jnp.minimum(
            self.starts[self.place], self.pages.shape[1] * self.keys.shape[2] - 1
        )
        turn = me * self.splits + split
        first_step = self.read(kv_head, position, turn)  # It is on its way during RoPE.
        if self.splits == 1:  # Over a long cache memory is busy.
            self.prefetch_upcoming()
        for index in range(min(self.warpgroups, self.tokens)):
            when(me == index)(functools.partial(self.rotate, index, first_head, kv_head))
        meet(self.barriers.at[0])

        sums = self.attend(kv_head, position, turn, first_step)
        for head, own in enumerate(sums):
            for buffer, values in zip(self.partial, own, strict=True):
                store(buffer.at[head, pl.ds(me * self.shape[0], self.shape[0])], values)
        meet(self.barriers.at[1])

        for head in range(self.together):
            finish = functools.partial(self.finish, head, split, first_head + head)
            when(me == head % self.warpgroups)(finish)
        is_writer = (me == self.warpgroups - 1) & (split == 0) & (first_head == kv_head * group)
        when(is_writer)(lambda: self.write(kv_head, position))

    def prefetch_upcoming(self) -> None:
        """Each block asks for an equal share, from the warpgroup that has the least to do."""
        groups = self.heads // self.together
        block = self.place * groups + lax.axis_index("heads")

        @when(bool(self.upcoming) and lax.axis_index("warpgroup") == self.warpgroups - 1)
        def prefetch_shares() -> None:
            for array in self.upcoming:
                if share := array.shape[0] // (groups * self.tokens):
                    prefetch(array.at[pl.ds(block * share, share)])

    def rotate(self, warpgroup: int, first_head: jax.Array, kv_head: jax.Array) -> None:
        """RoPE, rounded as the cache would round it. The warpgroups share out a run's tokens."""
        q, k, v, cos, sin = self.token
        pairs, dim = cos.shape[1], self.shape[1]
        tokens = range(warpgroup, self.tokens, self.warpgroups)
        sources: dict[int, tuple[Any, Index, Index]]  # for each row of `turned`
        sources = {self.together + 2 * token: (k, token, kv_head) for token in tokens}
        if warpgroup == min(self.warpgroups, self.tokens) - 1:
            sources |= {head: (q, self.place, first_head + head) for head in range(self.together)}
        edges = sorted({0, pairs, 2 * pairs, dim})  # The values past the pairs are not turned.
        parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
        # All loads come before the first store, so that they wait for memory together.
        loaded = {
            row: [_read(cos, token), _read(sin, token), *(_read(x, token, head, p) for p in parts)]
            for row, (x, token, head) in sources.items()
        }
        values = [_read(v, token, kv_head) for token in tokens]
        for token, value in zip(tokens, values, strict=True):
            store(self.turned.at[self.together + 2 * token + 1], value)
        for row, (cos, sin, first, second, *rest) in loaded.items():
            results = first * cos - second * sin, second * cos + first * sin, *rest
            for part, result in zip(parts, results, strict=True):
                store(self.turned.at[row, part], result.astype(self.keys.dtype).astype(jnp.float32))

    def earliest(self, position: jax.Array) -> Index:
        return jnp.maximum(position - self.window + 1, 0) if self.window else 0

    def steps(self, position: jax.Array, turn: jax.Array) -> jax.Array:
        """Of the warpgroup whose first turn this is."""
        first, end = self.earliest(position), position - self.place + self.step_keys - 1
        turns = lax.div(end, self.step_keys) - lax.div(first, self.step_keys)
        return lax.div(turns - turn + self.stride - 1, self.stride)

    def read(self, kv_head: jax.Array, position: jax.Array, turn: jax.Array) -> Step:
        """The keys of a turn, counted from the first that the token sees."""
        height, page, earliest = self.shape[0], self.keys.shape[2], self.earliest(position)
        start = (lax.div(earliest, self.step_keys) + turn) * self.step_keys
        own = self.pages[0, jnp.minimum(lax.div(start, page), self.pages.shape[1] - 1)]
        slot = lax.rem(start, page)
        rows = range(0, self.step_keys, height)
        slots = [pl.ds(slot + row, height) for row in rows]
        places = [self.offsets() + (start + row) for row in rows]
        return Step(
            [load(self.keys.at[own, kv_head, some], self.layout) for some in slots],
            [load(self.values.at[own, kv_head, some], self.layout) for some in slots],
            [(place >= earliest) & (place < position - self.place) for place in places],
        )

    def offsets(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, 0, layout=self.layout).max(axis=1)

    def attend(
        self, kv_head: jax.Array, position: jax.Array, turn: jax.Array, first_step: Step
    ) -> list[Sums[jax.Array]]:
        """The sums over this warpgroup's turns. The very first has the new keys too."""
        height, dim = self.shape
        queries = [self.repeated(head) * (dim**-0.5 * LOG2_E) for head in range(self.together)]

        def add_step(step: jax.Array, sums: list[Sums[jax.Array]]) -> list[Sums[jax.Array]]:
            own = turn + step * self.stride
            return self.added(sums, queries, self.read(kv_head, position, own))

        floor, zero = (filled((height,), x, self.layout.reduce(1)) for x in (FLOOR, 0))
        sums = [Sums(floor, zero, filled(self.shape, 0, self.layout))] * self.together
        sums = self.added(sums, queries, self.new_keys(turn))
        sums = self.added(sums, queries, first_step)
        return lax.fori_loop(1, self.steps(position, turn), add_step, sums)

    def repeated(self, row: Index) -> jax.Array:
        """A row of `turned`, in the place of every key."""
        vector = load(self.turned.at[row], self.layout.reduce(0))
        return spread(vector, self.shape, (1,), self.layout)

    def new_keys(self, turn: jax.Array) -> Step:
        """The token's own key, then those before it in the run. A later one is not even read."""
        ages = plgpu.broadcasted_iota(jnp.int32, self.shape, 0, layout=self.layout)
        key, value = (self.repeated(self.together + 2 * self.place + part) for part in (0, 1))
        for age in range(1, self.tokens):
            row = self.together + 2 * jnp.maximum(self.place - age, 0)
            key = jnp.where(ages == age, self.repeated(row), key)
            value = jnp.where(ages == age, self.repeated(row + 1), value)
        oldest = jnp.minimum(self.place, (self.window or self.tokens) - 1)
        return Step([key], [value], [self.offsets() <= jnp.where(turn == 0, oldest, -1)])

    def added(
        self, sums: list[Sums[jax.Array]], queries: list[jax.Array], step: Step
    ) -> list[Sums[jax.Array]]:
        def each(per_key: jax.Array) -> jax.Array:
            return spread(per_key, self.shape, (0,), self.layout)

        updated = []
        for (old_max, total, weighted), q in zip(sums, queries, strict=True):
            scores = [
                jnp.where(is_seen, (q * k).sum(axis=1), -jnp.inf)
                for k, is_seen in zip(step.keys, step.is_visible, strict=True)
            ]
            new_max = functools.reduce(jnp.maximum, scores, old_max)
            rescale = jnp.exp2(old_max - new_max)
            total, weighted = total * rescale, weighted * each(rescale)
            for score, v in zip(scores, step.values, strict=True):
                weight = jnp.exp2(score - new_max)
                total, weighted = total + weight, weighted + each(weight) * v
            updated.append(Sums(new_max, total, weighted))
        return updated

    def finish(self, own: int, split: jax.Array, head: Index) -> None:
        sums = _merged(self.partial, own)
        if self.tokens > 1:
            self.interleave(self.turned.at[own], sums, head)
        elif self.splits == 1:
            _store_mean(self.out.at[head], sums)
        else:
            self.out.running_max[head, split] = sums.running_max
            self.out.running_sum[head, split] = sums.running_sum
            store(self.out.weighted.at[head, split], sums.weighted)

    def interleave(self, staging: Ref, sums: Sums[jax.Array], head: Index) -> None:
        """Registers cannot be cut into slices, so the mean passes through shared memory."""
        _store_mean(staging, sums)
        plgpu.commit_smem()
        width = self.out.shape[2]
        slices = [_read(staging, pl.ds(at, width)) for at in range(0, self.shape[1], width)]
        for index, values in enumerate(slices):
            own = self.out.at[head * len(slices) + index, self.place]
            store(own, values.astype(own.dtype))

    def write(self, kv_head: jax.Array, position: jax.Array) -> None:
        """As in the model, a value that is not finite spoils its key and not the page."""
        page = self.keys.shape[2]
        place = self.pages[0, lax.div(position, page)], kv_head, lax.rem(position, page)
        k, v = (_read(self.turned, self.together + 2 * self.place + row) for row in (0, 1))
        is_finite = jnp.abs(v) < jnp.inf
        store(self.keys.at[place], jnp.where(is_finite, k, jnp.nan).astype(self.keys.dtype))
        store(self.values.at[place], jnp.where(is_finite, v, 0).astype(self.values.dtype))


def _sums[T](make: Callable[..., T], heads: int, parts: int, dim: int) -> Sums[T]:
    return Sums(*(make((heads, parts, *last), jnp.float32) for last in ((), (), (dim,))))


def _merged(parts: Sums[Ref], head: Index) -> Sums[jax.Array]:
    """Bring the parts of a head's sums to one maximum, and add them up."""
    maxima, totals, weighted = (buffer.at[head] for buffer in parts)
    layout = tiled(warps=(1, 4), lanes=(4, 8), vector=min(weighted.shape[1] // 32, 8))
    maxima, totals = load(maxima, layout.reduce(1)), load(totals, layout.reduce(1))
    values = load(weighted, layout)
    shares = jnp.exp2(maxima - (largest := maxima.max()))
    values *= spread(shares, weighted.shape, (0,), layout)
    return Sums(largest, (shares * totals).sum(), values.sum(axis=0))


def _store_mean(out: Ref, sums: Sums[jax.Array]) -> None:
    store(out, (sums.weighted * (1 / sums.running_sum)).astype(out.dtype))


def _keys_at_once(dim: int) -> int:
    """A thread reads 8 values with one instruction, and no key is shared between two warps."""
    return max(128 * 8 // dim, 4)


def _read(source: Any, *index: Any) -> jax.Array:
    """A vector in float32. Each warp holds all of it."""

    def read(memory: Ref) -> jax.Array:
        vector = memory.at[index] if index else memory
        return load(vector, tiled(warps=(1,), lanes=(math.gcd(vector.shape[0], 32),), vector=1))

    return evaluate(jax.tree.map(read, source)).astype(jnp.float32)
