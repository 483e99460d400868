"""GGUF files with random weights in llama.cpp's mix of tensor types, written once and kept."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from benchmarks.shapes import CONV_WIDTH, DELTA_DIM, Shape
from scops.runtime import cache_folder

# The byte offset and value of each float16 scale in a block. They make the weights about 0.02 wide.
SCALES = {
    "Q4_K": {0: 1e-4, 2: 7.5e-4},
    "Q5_K": {0: 5e-5, 2: 7.75e-4},
    "Q6_K": {208: 1.5e-5},
    "IQ4_XS": {0: 1.5e-5},
    "IQ4_NL": {0: 3e-4},
    "Q3_K": {108: 5e-4},
    "IQ3_S": {0: 1.4e-4},
}
MIXED_IN = ("IQ4_XS", "IQ4_NL", "Q3_K", "IQ3_S")  # as in Unsloth's dynamic files
WIDENED = ("attn_v", "attn_qkv", "ffn_down")
DISTINCT_BLOCKS = 100_003  # They repeat after this many, which is quicker to write.


def synthetic_gguf(shape: Shape, mix: str) -> Path:
    """`mix` is q4_k_m, q5_k_m, q6_k, or `mixed`: q4_k_m with every third matrix of MIXED_IN."""
    name = f"{shape.architecture}-{shape.layers}x{shape.width}-{shape.tied:d}-{mix}.gguf"
    path = cache_folder() / "benchmarks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _write(path.with_suffix(".partial"), shape, mix)
            path.with_suffix(".partial").rename(path)
    return path


def random_blocks(rng: np.random.Generator, rows: int, columns: int, kind: str) -> np.ndarray:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = rows * columns // weights
    blocks = rng.integers(256, size=(min(count, DISTINCT_BLOCKS), size), dtype=np.uint8)
    for offset, value in SCALES[kind].items():
        blocks[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)
    return np.resize(blocks, (count, size)).reshape(rows, -1)


def matrix_bytes(rows: int, columns: int, kind: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return rows * columns // weights * size


def bytes_per_token(shape: Shape, mix: str) -> int:
    """The weights that decoding reads: all but an embedding that is not also the head."""
    return sum(
        matrix_bytes(rows, columns, "BF16" if mix == "bf16" else kind)
        for name, rows, columns, kind in _matrices(shape, mix)
        if shape.tied or name != "token_embd"
    )


def _matrices(s: Shape, mix: str) -> Iterator[tuple[str, int, int, str]]:
    base = "Q4_K" if mix == "mixed" else mix.upper().removesuffix("_M")
    eighth = s.layers // 8
    others = itertools.cycle([one for kind in MIXED_IN for one in (kind, None, None)])
    yield "token_embd", s.vocab, s.width, "Q6_K" if s.tied else base
    for layer in range(s.layers):
        is_wide = layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2
        for name, (rows, columns) in s.matrices(layer).items():
            kind = "Q6_K" if is_wide and name in WIDENED else base
            yield f"blk.{layer}.{name}", rows, columns, (mix == "mixed" and next(others)) or kind
    if not s.tied:
        yield "output", s.vocab, s.width, "Q6_K"


def _floats(s: Shape, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    yield "output_norm.weight", np.ones(s.width)
    for layer in range(s.layers):
        gains = {"attn": s.width, "post_attention" if s.value_heads else "ffn": s.width}
        if s.is_recurrent(layer):
            channels = s.matrices(layer)["attn_qkv"][0]
            gains["ssm"] = DELTA_DIM
            yield f"blk.{layer}.ssm_conv1d.weight", rng.normal(0, 0.3, (channels, CONV_WIDTH))
            yield f"blk.{layer}.ssm_dt.bias", np.full(s.value_heads, -3)
            yield f"blk.{layer}.ssm_a", np.full(s.value_heads, -1)
        elif s.value_heads:
            gains |= {"attn_q": s.head_dim, "attn_k": s.head_dim}
        for name, size in gains.items():
            yield f"blk.{layer}.{name}_norm.weight", np.ones(size)


def _describe(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_context_length(8192)
    writer.add_embedding_length(s.width)
    writer.add_block_count(s.layers)
    writer.add_feed_forward_length(s.ffn)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_key_length(s.head_dim)
    writer.add_value_length(s.head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    writer.add_rope_dimension_count(s.head_dim // 4 if s.value_heads else s.head_dim)
    writer.add_vocab_size(s.vocab)
    writer.add_tokenizer_model("none")
    if s.value_heads:
        writer.add_rope_dimension_sections([s.head_dim // 8, 0, 0, 0])
        writer.add_full_attention_interval(4)
        writer.add_ssm_conv_kernel(CONV_WIDTH)
        writer.add_ssm_state_size(DELTA_DIM)
        writer.add_ssm_group_count(s.key_heads)
        writer.add_ssm_time_step_rank(s.value_heads)
        writer.add_ssm_inner_size(s.value_heads * DELTA_DIM)


def _write(path: Path, s: Shape, mix: str) -> None:
    writer = gguf.GGUFWriter(path, s.architecture)
    rng = np.random.default_rng(0)
    _describe(writer, s)
    for name, rows, columns, kind in _matrices(s, mix):
        blocks = random_blocks(rng, rows, columns, kind)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    for name, values in _floats(s, rng):
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
