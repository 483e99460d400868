"""Plain JAX with cuDNN attention: what a JAX user gets with no kernels of ours."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.shapes import ATTENTION, MODELS, SMOKE, Attention, Shape
from benchmarks.worker import Bench, Measure, seconds

cudnn = functools.partial(
    jax.nn.dot_product_attention, is_causal=True, implementation="xla" if SMOKE else "cudnn"
)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def timer(function: Callable[..., Any], *arguments: Any) -> Measure:
    """Compile now, and return what times a call."""
    call = functools.partial(jax.jit(function), *arguments)
    jax.block_until_ready(call())
    return lambda: seconds(call, jax.block_until_ready)


def attention_timer(
    attend: Callable[..., jax.Array], s: Attention, passes: str, **masks: jax.Array
) -> Measure:
    q, k, v, ct = (
        normal(i, s.batch, s.length, n, s.dim)
        for i, n in enumerate((s.heads, s.kv_heads, s.kv_heads, s.heads))
    )
    if passes == "forward":
        return timer(lambda qkv, masks: attend(*qkv, **masks), (q, k, v), masks)
    return timer(
        lambda qkv, masks, ct: jax.vjp(functools.partial(attend, **masks), *qkv)[1](ct),
        (q, k, v),
        masks,
        ct,
    )


def attention(bench: Bench) -> None:
    def prepare(shape: str, passes: str) -> Measure:
        time = attention_timer(cudnn, ATTENTION[shape], passes)
        return lambda: ATTENTION[shape].teraflops(passes) / time()

    bench.measure(prepare)


def rehearse(bench: Bench, name: str) -> Any:
    """The compiled training step. The second process to ask finds it in the cache."""
    jax.config.update("jax_compilation_cache_dir", str(bench.scratch / "plain-jax"))
    s = MODELS[name]

    def update(state: Any, ids: jax.Array) -> Any:
        value, grads = jax.value_and_grad(_loss)(state[0], ids, s)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    return jax.jit(update, donate_argnums=0).lower(*jax.eval_shape(lambda: _start(s))).compile()


def train(bench: Bench, name: str) -> None:
    s, compiled = MODELS[name], rehearse(bench, name)
    (state, ids), sizes = _start(s), compiled.memory_analysis()

    def step() -> jax.Array:
        nonlocal state
        state, value = compiled(state, ids)
        return value

    speed = s.batch * s.seq / seconds(step, jax.block_until_ready, 4, 3)
    bench.report(
        speed=speed, memory=(sizes.temp_size_in_bytes + sizes.argument_size_in_bytes) / 2**30
    )


def _start(s: Shape) -> Any:
    keys = iter(jax.random.split(jax.random.key(0), 999))

    def weight(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def layer() -> dict[str, jax.Array]:
        mixing = {
            "qkv": weight(s.width, (s.heads + 2 * s.kv_heads) * s.head_dim),
            "out": weight(s.width, s.width),
        }
        feeding = {"up": weight(s.width, 2 * s.ffn), "down": weight(s.ffn, s.width)}
        return mixing | feeding | {"norm1": jnp.ones(s.width), "norm2": jnp.ones(s.width)}

    params = {
        "embed": weight(s.vocab, s.width),
        "norm": jnp.ones(s.width),
        "layers": [layer() for _ in range(s.layers)],
    }
    return (params, optimizer.init(params)), jax.random.randint(
        next(keys), (s.batch, s.seq + 1), 0, s.vocab
    )


def _loss(params: Any, ids: jax.Array, s: Shape) -> jax.Array:
    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * gain).astype(
            x.dtype
        )

    def rope(x: jax.Array) -> jax.Array:
        angle = jnp.arange(s.seq)[:, None, None] * 1e4 ** -jnp.linspace(0, 1, s.head_dim // 2)
        (lo, hi), cos, sin = jnp.split(x, 2, -1), jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([lo * cos - hi * sin, hi * cos + lo * sin], -1).astype(x.dtype)

    p = jax.tree.map(lambda a: a.astype(jnp.bfloat16), params)
    x = p["embed"][ids[:, :-1]]
    for w in p["layers"]:
        heads = (norm(x, w["norm1"]) @ w["qkv"]).reshape(s.batch, s.seq, -1, s.head_dim)
        q, k, v = jnp.split(heads, [s.heads, s.heads + s.kv_heads], 2)
        x += cudnn(rope(q), rope(k), v).reshape(x.shape) @ w["out"]
        gate, up = jnp.split(norm(x, w["norm2"]) @ w["up"], 2, -1)
        x += (jax.nn.silu(gate) * up) @ w["down"]
    logits = (norm(x, p["norm"]) @ p["embed"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()
