"""Time the quantizer on a model of Llama 3 8b's shape: `python -m benchmarks.quantize [MIX ...]`."""

import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from model import ModelConfig, Transformer
from scops.formats.quantize import kind_in_mix, quantize_matrix

LLAMA_8B = ModelConfig(128_256, 4096, 32, 32, 8, 128, 14_336, tied_embeddings=False)


class Timing(NamedTuple):
    seconds: float
    weights: int
    bytes: int


def time_quantization(mix: str, config: ModelConfig = LLAMA_8B) -> Timing:
    """From random bfloat16 matrices on the device to GGML's bytes on the host, compilation included."""
    shapes = flatten_dict(jax.eval_shape(Transformer(config).initial_variables, jax.random.key(0))["params"])
    matrices = {path: leaf.shape for path, leaf in shapes.items() if leaf.ndim == 2}
    jax.clear_caches()
    seconds, weights, size = 0.0, 0, 0
    for index, (path, shape) in enumerate(matrices.items()):
        matrix = jax.block_until_ready(0.02 * jax.random.normal(jax.random.key(index), shape, jnp.bfloat16))
        start = time.perf_counter()
        size += quantize_matrix(matrix, kind_in_mix(mix, path, shape[1], config)).nbytes
        seconds += time.perf_counter() - start
        weights += matrix.size
    return Timing(seconds, weights, size)


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    device = jax.devices()[0]
    for mix in sys.argv[1:] or ["q4_k_m"]:
        seconds, weights, size = time_quantization(mix)
        print(f"{mix} on {device.device_kind}: {weights / 1e9:.2f}b weights to {size / 2**30:.2f} GiB, {seconds:.1f} s")
    if memory := device.memory_stats():
        print(f"peak device memory, the random matrix included: {memory['peak_bytes_in_use'] / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
