"""Generation through the engine that `infer.py` runs, sampling included."""

import dataclasses
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import DECODE, DEPTH, MODELS, PREFILL, Shape
from benchmarks.synthetic import synthetic_gguf
from benchmarks.worker import Bench, Measure
from model import LoraConfig, ModelConfig, Transformer
from scops.formats import LoadedModel, load_model, resolve_dtype
from scops.generation import Engine, Sampling
from scops.generation.batching import Features
from scops.generation.engine import SMALLEST_CACHE
from scops.runtime import configure_jax
from scops.training.progress import peak_memory

SHORT_PROMPT = 16
REPEATS = 3


def speed(bench: Bench, name: str, _group: str) -> None:
    """Rows of one group share a process."""
    configure_jax()
    base = load(name)

    def prepare(_: str, case: str) -> Measure:
        loaded = _with_adapter(base) if case == "adapter" else base
        model = loaded.transformer(
            resolve_dtype("auto"), case if case in ("portable", "triton", "xla") else "auto"
        )
        engine = Engine(model, loaded.variables)
        if case == "long-cache":  # as a chat has
            engine.prepare(1, features=Features())
        sampling = Sampling(temperature=0.8, top_p=0.95) if case == "top-p" else Sampling()
        shape = (
            8 if case == "batch-8" else 1,
            {"deep": DEPTH, "prefill": PREFILL}.get(case, SHORT_PROMPT),
        )
        rng = np.random.default_rng(0)

        def rate() -> float:
            prompts = rng.integers(model.config.vocab_size, size=shape).tolist()  # None is cached.
            start = time.perf_counter()
            stream = engine.stream(
                prompts, sampling, max_tokens=1 if case == "prefill" else 1 + DECODE
            )
            next(stream)
            first = time.perf_counter()
            if case == "prefill":
                return PREFILL / (first - start)
            return sum(len(ids) for chunk in stream for ids in chunk) / (
                time.perf_counter() - first
            )

        rate()
        return lambda: statistics.median(rate() for _ in range(REPEATS))

    bench.measure(prepare)


def start(bench: Bench, name: str, cache: str) -> None:
    """The time to a new process's first token; its peak memory, less the cache, over the file."""
    if cache == "cold":
        shutil.rmtree(bench.scratch / "first-token", ignore_errors=True)
    configure_jax()
    jax.config.update("jax_compilation_cache_dir", str(bench.scratch / "first-token"))
    loaded = load(name)
    engine = Engine(loaded.transformer(resolve_dtype("auto")), loaded.variables)
    stream = engine.stream([range(SHORT_PROMPT)], Sampling(), max_tokens=1 + DECODE)
    next(stream)
    elapsed = time.time() - bench.started
    list(stream)
    held = peak_memory() - MODELS[name.split("-")[0]].cache_bytes(SMALLEST_CACHE)
    bench.report(
        **{f"first_token_{cache}": elapsed}, memory=held / Path(loaded.source).stat().st_size
    )


def write(_: Bench, name: str) -> None:
    size, mix = name.split("-")
    synthetic_gguf(MODELS[size], mix)


def model_config(s: Shape) -> ModelConfig:
    return ModelConfig(
        s.vocab, s.width, s.layers, s.heads, s.kv_heads, s.head_dim, s.ffn, tied_embeddings=s.tied
    )


def load(name: str) -> LoadedModel:
    size, mix = name.split("-")
    if mix != "bf16":
        return load_model(synthetic_gguf(MODELS[size], mix), dtype=resolve_dtype("auto"))
    config = model_config(MODELS[size])
    return LoadedModel(
        config, random_variables(Transformer(config), "params", jnp.bfloat16), None, name, name
    )


def _with_adapter(base: LoadedModel) -> LoadedModel:
    lora = LoraConfig(rank=16)
    matrices = random_variables(Transformer(base.config, lora=lora), "lora", jnp.float32)
    return dataclasses.replace(base, lora=lora, lora_params=matrices)


def random_variables(model: Transformer, collection: str, dtype: Any, seed: int = 0) -> Any:
    def fill(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return (
            0.02 * jax.random.normal(key, leaf.shape, dtype)
            if leaf.ndim > 1
            else jnp.ones(leaf.shape)
        )

    key = jax.random.key(seed)
    return jax.tree.map(fill, jax.eval_shape(model.initial_variables, key)[collection])
