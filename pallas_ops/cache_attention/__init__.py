"""Attention of new tokens over a KV cache, which holds their own keys and values already."""

import jax
import jax.numpy as jnp

from pallas_ops.attention import head_size_obstacle
from pallas_ops.cache_attention import one_token, pallas, reference
from pallas_ops.cache_attention.splits import KEYS, QUERIES
from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.precision import floats


def cache_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    *,
    implementation: str = "auto",
) -> jax.Array:
    """q [batch, heads, dim] over keys and values [batch, KV heads, capacity, dim].

    A row sees its first `lengths` slots. The others may hold any finite values. A length of 0 gives
    zeros. `implementation` is auto, pallas, triton or xla.
    """
    if len(q) != len(keys):
        raise ValueError(f"q {q.shape} and keys {keys.shape} do not fit")
    own_page = jnp.arange(len(q))[:, None]
    return paged_attention(
        q[:, None], keys, values, own_page, lengths - 1, implementation=implementation
    )[:, 0]


def paged_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    starts: jax.Array,
    *,
    window: int | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """Blocks of queries [blocks, length, heads, dim] over pools [pages, KV heads, page, dim].

    `pages` [blocks, columns] lists the pages of each block's sequence in order, and `starts` gives
    the position of its first query. A query sees the keys up to its own, or the last `window` of
    them. Hidden values must be finite. A long prompt is many blocks with the same pages.
    """
    blocks, _, heads, dim = q.shape
    kv_heads = keys.shape[1]
    if (
        keys.shape != values.shape
        or keys.shape[3] != dim
        or heads % kv_heads
        or not pages.shape[:1] == starts.shape == (blocks,)
    ):
        raise ValueError(
            f"q {q.shape}, keys {keys.shape}, values {values.shape}, pages {pages.shape} "
            f"and lengths {starts.shape} do not fit"
        )
    if not floats(q).dtype == keys.dtype == values.dtype:
        raise ValueError(
            "q, keys and values must have one dtype, "
            f"not {q.dtype}, {keys.dtype} and {values.dtype}"
        )
    match _implementation(q, keys, implementation):
        case "pallas":
            return pallas.paged_attention(q, keys, values, pages, starts, window=window)
        case "triton":
            from pallas_ops.cache_attention import triton_kernel

            return triton_kernel.paged_attention(q, keys, values, pages, starts, window=window)
    return reference.paged_attention(q, keys, values, pages, starts, window)


def is_one_kernel(
    q: jax.Array,
    keys: jax.Array,
    pages: jax.Array,
    *,
    run: int,
    window: int | None,
    implementation: str,
) -> bool:
    """Whether `one_token.attend` can stand in for RoPE, the cache's write and `paged_attention`.

    Each `run` blocks follow each other in one sequence.
    """
    is_one_run = q.shape[:2] == (run, 1) and len(pages) == run and q.dtype == keys.dtype
    is_fit = is_one_run and one_token.takes_run(run, keys, pages, window)
    return is_fit and _implementation(q, keys, implementation) == "pallas"


def _implementation(q: jax.Array, keys: jax.Array, requested: str) -> str:
    _, length, heads, dim = q.shape
    _, kv_heads, page, _ = keys.shape
    obstacle = dtype_obstacle(q.dtype) or head_size_obstacle(dim)
    if page % KEYS or length not in (1, QUERIES) or heads > QUERIES * kv_heads:
        obstacle = (
            f"needs pages in multiples of {KEYS}, blocks of 1 or {QUERIES} tokens, "
            f"and at most {QUERIES} heads to a KV head"
        )
    too_wide = "takes no heads above 256" if dim > 256 else None
    obstacles = {"pallas": obstacle, "triton": obstacle or too_wide}
    return choose("cache attention", requested, obstacles)
