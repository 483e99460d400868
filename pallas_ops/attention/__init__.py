"""Flash attention."""

import jax
import jax.numpy as jnp

from pallas_ops.attention import pallas, reference
from pallas_ops.attention.tuning import BY_HEAD_SIZE
from pallas_ops.dispatch import choose, dtype_obstacle
from pallas_ops.precision import floats


def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    segment_ids: jax.Array | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """softmax(scale * q k) v over arrays [batch, length, heads, dim], in memory linear in length.

    k and v may have fewer heads than q, each shared by a group. `scale` defaults to dim ** -0.5. With
    `segment_ids` [batch, length], a token sees only tokens that have its id. `implementation` is auto,
    pallas, cudnn, xla or portable, which is auto without pallas.
    """
    _check(q, k, v, causal, segment_ids)
    q, dim = floats(q), q.shape[-1]
    scale = dim**-0.5 if scale is None else float(scale)
    obstacles = {"pallas": dtype_obstacle(q.dtype) or head_size_obstacle(dim)}
    obstacles["cudnn"] = obstacles["pallas"] or (
        None if segment_ids is None else "takes no segment ids"
    )
    if q.shape[1] % 2 or k.shape[1] % 2:
        obstacles["cudnn"] = obstacles["cudnn"] or "has no gradient at odd lengths"
    if implementation == "portable":
        implementation, obstacles = "auto", {"cudnn": obstacles["cudnn"]}
    match choose("attention", implementation, obstacles):
        case "pallas":
            return pallas.attention(q, k, v, segment_ids, causal=causal, scale=scale)
        case "cudnn":
            return jax.nn.dot_product_attention(
                q, k, v, scale=scale, is_causal=causal, implementation="cudnn"
            )
        case _:
            return reference.attention(q, k, v, segment_ids, causal=causal, scale=scale)


def head_size_obstacle(dim: int) -> str | None:
    return None if dim in BY_HEAD_SIZE else f"needs a head size in {list(BY_HEAD_SIZE)}, not {dim}"


def _check(
    q: jax.Array, k: jax.Array, v: jax.Array, causal: bool, segment_ids: jax.Array | None
) -> None:
    shapes = f"q {q.shape}, k {k.shape}, v {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or 0 in q.shape + k.shape:
        raise ValueError(
            f"attention takes [batch, length, heads, dim] arrays, k and v alike and none empty: {shapes}"
        )
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"q and k must have the same batch and head size: {shapes}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a multiple of k's: {shapes}")
    if (causal or segment_ids is not None) and q.shape[1] != k.shape[1]:
        raise ValueError(f"a causal or segment mask needs q and k of one length: {shapes}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if segment_ids is not None and (
        segment_ids.shape != q.shape[:2] or not jnp.isdtype(segment_ids.dtype, "integral")
    ):
        raise ValueError(
            f"segment_ids must be integers {q.shape[:2]}, not {segment_ids.dtype} {segment_ids.shape}"
        )
