import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import flash_attention
from pallas_ops.attention.schedule import Tiles


class Case(NamedTuple):
    length: int
    dim: int = 64
    batch: int = 1
    heads: int = 2
    kv_heads: int = 1
    keys: int | None = None
    causal: bool = True
    scale: float | None = None
    segments: str | None = None
    dtype: type = jnp.bfloat16
    offset: float = 0  # added to every score
    window: int | None = None


CASES = {
    "causal": Case(384, kv_heads=2),
    "length_1": Case(1, dim=128, heads=1),
    "length_127_unmasked": Case(127, causal=False, dtype=jnp.float16, scale=-0.2),
    "length_129_grouped": Case(129, dim=128, dtype=jnp.float16, batch=2),
    "packed": Case(400, dim=128, heads=1, segments="documents"),
    "shuffled_ids": Case(200, heads=1, causal=False, segments="shuffled"),
    "scores_below_minus_89": Case(130, heads=1, keys=260, causal=False, offset=-128),
}
LARGE = {
    "length_4092": Case(4092, dim=128, heads=8, kv_heads=2),
    "many_tiles": Case(1024, batch=6, heads=12, kv_heads=12),
    "packed_long": Case(2048, batch=3, heads=14, kv_heads=2, segments="documents"),
    "packed_many_rounds": Case(1100, dim=128, batch=7, heads=10, kv_heads=10, segments="documents"),
    "unmasked_long": Case(
        1280, dim=128, batch=4, heads=8, kv_heads=4, causal=False, dtype=jnp.float16
    ),
}


def inputs(case):
    rng = np.random.default_rng(0)
    queries = (case.batch, case.length, case.heads, case.dim)
    keys = (case.batch, case.keys or case.length, case.kv_heads, case.dim)
    q, k, v, d_out = (rng.normal(size=shape) for shape in (queries, keys, keys, queries))
    if case.offset:
        q[..., 0], k[..., 0] = case.offset * case.dim**0.5, 1
    ids = None
    if case.segments == "documents":
        ids = np.cumsum(rng.random(queries[:2]) < 1 / 100, axis=1)
        ids[:, -9:] = -1
    if case.segments == "shuffled":
        ids = rng.integers(-2, 2, queries[:2])
    return *(array.astype(case.dtype) for array in (q, k, v, d_out)), ids


@functools.cache
def float64_attention(case):
    *arrays, ids = inputs(case)
    q, k, v, d_out = (array.astype(np.float64).swapaxes(1, 2) for array in arrays)
    k, v = (np.repeat(array, case.heads // case.kv_heads, axis=1) for array in (k, v))
    scale = case.scale or case.dim**-0.5
    scores = q @ k.mT * scale
    if case.causal:
        scores = np.where(np.tri(case.length, dtype=bool), scores, -np.inf)
    if case.window:
        scores = np.where(np.tri(case.length, k=-case.window, dtype=bool), -np.inf, scores)
    if ids is not None:
        scores = np.where(ids[:, None, :, None] == ids[:, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale

    def over_group(gradient):
        return gradient.reshape(case.batch, case.kv_heads, -1, *gradient.shape[2:]).sum(2)

    results = weights @ v, d_scores @ k, over_group(d_scores.mT @ q), over_group(weights.mT @ d_out)
    return [result.swapaxes(1, 2) for result in results]


def check(backend, case):
    def value_and_gradients(q, k, v, d_out, ids):
        options = {
            "causal": case.causal,
            "scale": case.scale,
            "window": case.window,
            "implementation": backend.implementation,
        }
        out, pullback = jax.vjp(
            functools.partial(flash_attention, segment_ids=ids, **options), q, k, v
        )
        return out, *pullback(d_out)

    tolerance = {jnp.bfloat16: 6e-3, jnp.float16: 1e-3, jnp.float32: 2e-6}[case.dtype]
    backend.check(value_and_gradients, inputs(case), lambda: float64_attention(case), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(backend, name):
    check(backend, CASES[name])


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", LARGE)
def test_large(backend, name):
    check(backend, LARGE[name])


@pytest.mark.parametrize("backend", ["cudnn"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        CASES["causal"],
        Case(130, dim=128, dtype=jnp.float16, causal=False, scale=0.2),
        Case(300, window=70),
        CASES["scores_below_minus_89"],
    ],
    ids=["causal", "unmasked", "window", "scores_below_minus_89"],
)
def test_cudnn(backend, case):
    check(backend, case)


@pytest.mark.parametrize("backend", ["xla"], indirect=True)
@pytest.mark.parametrize("window", [None, 37])
def test_float32_over_several_query_blocks(backend, window):
    check(backend, Case(1100, heads=1, segments="documents", dtype=jnp.float32, window=window))


def test_the_reference_needs_memory_linear_in_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 64), jnp.float32)
        gradient = jax.grad(
            lambda q, k, v: flash_attention(q, k, v, causal=True, implementation="xla").sum(),
            (0, 1, 2),
        )
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 5 * temporary_bytes(2048)


@pytest.mark.parametrize(
    ("k_shape", "message"),
    [
        ((2, 8, 2, 64), "same batch"),
        ((1, 8, 3, 64), "multiple"),
        ((1, 9, 2, 64), "one length"),
        ((8, 2, 64), "takes"),
    ],
)
def test_mismatched_shapes_are_named(k_shape, message):
    q, k = jnp.zeros((1, 8, 4, 64)), jnp.zeros(k_shape)
    with pytest.raises(ValueError, match=message) as error:
        flash_attention(q, k, k, causal=True)
    assert str(k_shape) in str(error.value)


def test_a_named_implementation_never_falls_back():
    x = jnp.zeros((1, 8, 1, 64))
    with pytest.raises(ValueError, match="pallas needs bfloat16 or float16"):
        flash_attention(x, x, x, implementation="pallas")
    with pytest.raises(ValueError, match="'fast' is not one of"):
        flash_attention(x, x, x, implementation="fast")


def over_workers(tiles, visit, costs=None):
    dealt = None if costs is None else tiles.deal(costs)
    return jax.vmap(
        lambda: tiles.loop(visit, dealt).turns, axis_name="workers", axis_size=tiles.workers
    )()


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("tiles", [Tiles(2, 3, 5, 4), Tiles(1, 2, 8, 7), Tiles(2, 2, 3, 4)])
def test_every_tile_goes_to_one_worker(tiles, uneven):
    def mark(tile, done):
        return done._replace(
            turns=done.turns
            + (1 << (tile.batch * tiles.heads + tile.head) * tiles.blocks + tile.block)
        )

    costs = jnp.asarray(np.random.default_rng(0).integers(0, 4, (tiles.batch, tiles.blocks)))
    marks = over_workers(tiles, mark, costs if uneven else None)
    assert marks.sum() == np.bitwise_or.reduce(marks) == 2 ** np.prod(tiles[:3]) - 1


def test_dealing_by_cost_evens_out_the_workers():
    tiles = Tiles(2, 8, 64, max_workers=128)
    costs = jnp.asarray(np.random.default_rng(0).integers(1, 12, (tiles.batch, tiles.blocks)))

    def add_cost(tile, done):
        return done._replace(turns=done.turns + costs[tile.batch, tile.block])

    loads = over_workers(tiles, add_cost, costs)
    assert loads.sum() == tiles.heads * costs.sum()
    assert loads.max() < 1.1 * loads.mean() < over_workers(tiles, add_cost).max()
