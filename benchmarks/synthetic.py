"""Llama GGUF files with random weights and llama.cpp's real mix of tensor types, written once and kept."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from benchmarks.shapes import Shape
from scops.runtime import cache_folder

# The byte offset and value of each float16 scale in a block. They keep the weights near zero mean and 0.02 wide.
SCALES = {"Q4_K": {0: 1e-4, 2: 7.5e-4}, "Q5_K": {0: 5e-5, 2: 7.75e-4}, "Q6_K": {208: 1.5e-5}}


def synthetic_gguf(shape: Shape, mix: str) -> Path:
    """`mix` is q4_k_m, q5_k_m or q6_k. The file has no tokenizer."""
    path = cache_folder() / "benchmarks" / f"{shape.layers}x{shape.width}-{shape.tied:d}-{mix}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _write(path.with_suffix(".partial"), shape, mix)
            path.with_suffix(".partial").rename(path)
    return path


def random_blocks(rng: np.random.Generator, rows: int, columns: int, kind: str) -> np.ndarray:
    words = rng.integers(2**64, size=matrix_bytes(rows, columns, kind) // 8, dtype=np.uint64)
    blocks = words.view(np.uint8).reshape(rows * columns // 256, -1)
    for offset, value in SCALES[kind].items():
        blocks[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def matrix_bytes(rows: int, columns: int, kind: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return rows * columns // weights * size


def bytes_per_token(shape: Shape, mix: str) -> int:
    """The weights that decoding reads: all but an embedding that is not also the head."""
    matrices = [(rows, columns, kind) for _, rows, columns, kind in _matrices(shape, mix)][
        0 if shape.tied else 1 :
    ]
    return sum(
        matrix_bytes(rows, columns, "BF16" if mix == "bf16" else kind)
        for rows, columns, kind in matrices
    )


def _matrices(s: Shape, mix: str) -> Iterator[tuple[str, int, int, str]]:
    base, eighth, kv = mix.upper().removesuffix("_M"), s.layers // 8, s.kv_heads * s.head_dim
    yield "token_embd", s.vocab, s.width, "Q6_K" if s.tied else base
    for i in range(s.layers):
        wider = "Q6_K" if i < eighth or i >= 7 * eighth or (i - eighth) % 3 == 2 else base
        yield f"blk.{i}.attn_q", s.width, s.width, base
        yield f"blk.{i}.attn_k", kv, s.width, base
        yield f"blk.{i}.attn_v", kv, s.width, wider
        yield f"blk.{i}.attn_output", s.width, s.width, base
        yield f"blk.{i}.ffn_gate", s.ffn, s.width, base
        yield f"blk.{i}.ffn_up", s.ffn, s.width, base
        yield f"blk.{i}.ffn_down", s.width, s.ffn, wider
    if not s.tied:
        yield "output", s.vocab, s.width, "Q6_K"


def _write(path: Path, s: Shape, mix: str) -> None:
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(8192)
    writer.add_embedding_length(s.width)
    writer.add_block_count(s.layers)
    writer.add_feed_forward_length(s.ffn)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    writer.add_rope_dimension_count(s.head_dim)
    writer.add_vocab_size(s.vocab)
    writer.add_tokenizer_model("none")
    for name, rows, columns, kind in _matrices(s, mix):
        blocks = random_blocks(rng, rows, columns, kind)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    for name in [
        "output",
        *(f"blk.{i}.{part}" for i in range(s.layers) for part in ("attn", "ffn")),
    ]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(s.width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
