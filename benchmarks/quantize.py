"""The quantizer, on a model of Llama 3 8b's shape."""

import time

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from benchmarks.generation import model_config
from benchmarks.shapes import MODELS
from benchmarks.worker import Bench
from model import Transformer
from scops.formats.quantize import kind_in_mix, quantize_matrix
from scops.training.progress import peak_memory


def quantize(bench: Bench, mix: str) -> None:
    """From random bfloat16 matrices on the device to GGML's bytes on the host, compiling too."""
    jax.config.update("jax_enable_compilation_cache", False)
    config, seconds = model_config(MODELS["8b"]), 0.0
    shapes = flatten_dict(
        jax.eval_shape(Transformer(config).initial_variables, jax.random.key(0))["params"]
    )
    matrices = {path: leaf.shape for path, leaf in shapes.items() if leaf.ndim == 2}
    bench.take_turn()
    for index, (path, shape) in enumerate(matrices.items()):
        matrix = jax.block_until_ready(
            0.02 * jax.random.normal(jax.random.key(index), shape, jnp.bfloat16)
        )
        start = time.perf_counter()
        quantize_matrix(matrix, kind_in_mix(mix, path, shape[1], config))
        seconds += time.perf_counter() - start
    bench.report(time=seconds, memory=peak_memory() / 2**30)  # The random matrix counts too.
