import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import cache_attention
from pallas_ops.cache_attention import one_token, paged_attention, splits
from pallas_ops.formulas import Interleaved

every_backend = pytest.mark.parametrize(
    "backend", ["xla", "lowered", "interpreted", "gpu", "triton"], indirect=True
)


@every_backend
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "capacity", "dim", "dtype", "blocks_wanted"),
    [
        ((1, 129, 0), 7, 1, 256, 64, jnp.bfloat16, 128),
        ((630,), 4, 2, 640, 128, jnp.float16, 4),
        ((321, 64), 6, 1, 384, 256, jnp.bfloat16, 4),
    ],
)
def test_only_the_filled_slots_count(
    backend, monkeypatch, lengths, heads, kv_heads, capacity, dim, dtype, blocks_wanted
):
    monkeypatch.setattr(splits, "TILES_WANTED", blocks_wanted)
    rng = np.random.default_rng(0)
    q = rng.normal(size=(len(lengths), heads, dim)).astype(dtype)
    keys, values = rng.normal(size=(2, len(lengths), kv_heads, capacity, dim)).astype(dtype)

    def float64():
        out = np.zeros(q.shape)
        for row, head in np.ndindex(q.shape[:2]):
            k, v = (
                cache[row, head * kv_heads // heads, : lengths[row]].astype(np.float64)
                for cache in (keys, values)
            )
            weights = np.exp(k @ q[row, head].astype(np.float64) / dim**0.5)
            out[row, head] = weights / weights.sum() @ v
        return out

    attend = functools.partial(cache_attention, implementation=backend.implementation)
    backend.check(
        attend,
        (q, keys, values, np.int32(lengths)),
        float64,
        4e-3 if dtype == jnp.bfloat16 else 5e-4,
    )


@every_backend
@pytest.mark.parametrize(
    ("starts", "length", "heads", "dim", "window", "tiles_wanted"),
    [
        ((0, 63, 64, 300), 1, 8, 128, None, 16),
        ((5, 319), 1, 4, 64, 100, 1),
        ((0, 192), 64, 4, 128, None, 1),
        ((256,), 64, 2, 256, 70, 4),
    ],
    ids=["tokens", "tokens-in-a-window", "prompts", "a-wide-prompt-in-a-window"],
)
def test_each_block_sees_its_own_pages(
    backend, monkeypatch, starts, length, heads, dim, window, tiles_wanted
):
    monkeypatch.setattr(splits, "TILES_WANTED", tiles_wanted)
    check_pages(backend, starts, length, heads, dim, window)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("starts", "length", "heads", "window", "tiles_wanted"),
    [((0, 100), 1, 16, None, 16), ((64,), 64, 2, 40, 1)],
    ids=["tokens", "a-prompt-in-a-window"],
)
def test_heads_of_512(backend, monkeypatch, starts, length, heads, window, tiles_wanted):
    monkeypatch.setattr(splits, "TILES_WANTED", tiles_wanted)
    check_pages(backend, starts, length, heads, 512, window)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("starts", "length"), [(range(0, 384, 5), 1), ((383,), 1), ((0, 320), 64), ((128,), 64)]
)
def test_many_heads_of_512(backend, starts, length):
    check_pages(backend, starts, length, 16, 512, None)


def test_triton_refuses_heads_of_512():
    q, cache = jnp.zeros((1, 1, 512), jnp.bfloat16), jnp.zeros((1, 1, 64, 512), jnp.bfloat16)
    with pytest.raises(ValueError, match="no heads above 256"):
        cache_attention(q, cache, cache, jnp.ones(1, int), implementation="triton")


def check_pages(backend, starts, length, heads, dim, window):
    rng = np.random.default_rng(0)
    q = rng.normal(size=(len(starts), length, heads, dim)).astype(jnp.bfloat16)
    keys, values = rng.normal(size=(2, 9, 2, 64, dim)).astype(jnp.bfloat16)
    pages = np.int32([rng.permutation(9)[:6] for _ in starts])

    def float64():
        out = np.zeros(q.shape)
        for block, token, head in np.ndindex(q.shape[:3]):
            end = starts[block] + token + 1
            k, v = (
                pool[pages[block], head * 2 // heads].reshape(-1, dim)[:end][-(window or end) :]
                for pool in (keys, values)
            )
            weights = np.exp(k.astype(float) @ q[block, token, head].astype(float) / dim**0.5)
            out[block, token, head] = weights / weights.sum() @ v.astype(float)
        return out

    attend = functools.partial(
        paged_attention, window=window, implementation=backend.implementation
    )
    backend.check(attend, (q, keys, values, pages, np.int32(starts)), float64, 4e-3)


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("position", "heads", "dim", "turned", "window", "is_split"),
    [
        (300, 2, 128, 128, None, False),
        pytest.param(0, 2, 64, 64, None, False, marks=pytest.mark.slow),
        pytest.param(64, 6, 64, 16, None, True, marks=pytest.mark.slow),
        pytest.param(383, 8, 256, 64, 100, True, marks=pytest.mark.slow),
        pytest.param(70, 2, 512, 512, None, False, marks=pytest.mark.slow),
        pytest.param(130, 16, 512, 128, None, True, marks=pytest.mark.slow),
    ],
)
def test_one_token_is_turned_stored_and_attended(
    backend, monkeypatch, position, heads, dim, turned, window, is_split
):
    monkeypatch.setattr(one_token, "SHORT_CACHE", 0 if is_split else 384)
    check_run(backend, 1, position, heads, dim, turned, window, is_racy=is_split)


@pytest.mark.parametrize("backend", ["lowered", "interpreted", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("tokens", "position", "heads", "dim", "turned", "window"),
    [
        (5, 190, 4, 128, 128, None),
        pytest.param(8, 0, 2, 64, 16, None, marks=pytest.mark.slow),
        pytest.param(4, 127, 2, 256, 64, 100, marks=pytest.mark.slow),
        pytest.param(3, 63, 2, 64, 64, 2, marks=pytest.mark.slow),
    ],
)
def test_a_run_of_tokens_is_turned_stored_and_attended(
    backend, tokens, position, heads, dim, turned, window
):
    check_run(backend, tokens, position, heads, dim, turned, window, is_racy=True)


def check_run(backend, tokens, position, heads, dim, turned, window, is_racy):
    if backend.name == "interpreted" and is_racy:  # Blocks read, and hide, what another writes.
        backend = dataclasses.replace(backend, detects_races=False)
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(tokens, n, dim)).astype(jnp.bfloat16) for n in (heads, 2, 2))
    keys, values = rng.normal(size=(2, 9, 2, 64, dim)).astype(jnp.bfloat16)
    pages = rng.permutation(9)[:6].astype(np.int32)
    angles, starts = rng.uniform(0, 6, (tokens, turned // 2)), position + np.arange(tokens)

    def turn(x):
        first, second, rest = np.split(np.float64(x), [turned // 2, turned], axis=2)
        pairs = (first + 1j * second) * np.exp(1j * angles[:, None])
        return np.dstack([pairs.real, pairs.imag, rest])

    def float64():
        pools, out = np.float64([keys, values]), np.zeros(q.shape)
        for token, at in enumerate(starts):
            pools[:, pages[at // 64], :, at % 64] = turn(k)[token], v[token]
            for head, query in enumerate(turn(q)[token]):
                own = pools[:, pages, head * 2 // heads].reshape(2, -1, dim)[:, : at + 1]
                seen_keys, seen_values = own[:, -(window or 384) :]
                weights = np.exp(seen_keys @ query / dim**0.5)
                out[token, head] = weights / weights.sum() @ seen_values
        return out, *pools

    def attend(*arguments):
        out, *pools = one_token.attend(*arguments, window=window)
        return (out.rows(tokens) if isinstance(out, Interleaved) else out).reshape(q.shape), *pools

    token = one_token.Token(q, k, v, np.float32(np.cos(angles)), np.float32(np.sin(angles)))
    arguments = token, keys, values, np.tile(pages, (tokens, 1)), np.int32(starts)
    upcoming = np.zeros((1000, 4, 16, 8), np.int32)
    backend.check(attend, (*arguments, upcoming), float64, 4e-3)
