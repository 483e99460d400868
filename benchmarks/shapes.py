"""The shapes on which Scops and its peers are compared. `--smoke` shrinks them all, under the same names."""

import os
from typing import NamedTuple

SMOKE = "SCOPS_BENCHMARKS_SMOKE" in os.environ


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    batch: int
    seq: int
    tied: bool = True

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def layer_weights(self) -> int:
        """Of all the layers' matrices."""
        return (
            self.layers
            * self.width
            * (2 * self.head_dim * (self.heads + self.kv_heads) + 3 * self.ffn)
        )

    def flops_per_token(self, *, frozen: bool = False) -> int:
        """Forward and backward, with causal attention at half the square and nothing recomputed."""
        weights = self.layer_weights + self.width * self.vocab
        return (4 if frozen else 6) * weights + 6 * self.layers * self.width * self.seq

    def cache_bytes(self, tokens: int) -> int:
        return 4 * self.layers * self.kv_heads * self.head_dim * tokens


class Attention(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int

    def teraflops(self, passes: str) -> float:
        """Of a causal `forward` pass, or of `both` passes."""
        return (
            {"forward": 2, "both": 7}[passes]
            * self.batch
            * self.heads
            * self.length**2
            * self.dim
            / 1e12
        )


MODELS = {
    "124m": Shape(768, 12, 12, 12, 2048, 50304, batch=64, seq=1024),
    "1b": Shape(2048, 16, 32, 8, 8192, 128256, batch=8, seq=2048),
    "8b": Shape(4096, 32, 32, 8, 14336, 128256, batch=4, seq=2048, tied=False),
}
ATTENTION = {
    "64x1024": Attention(64, 1024, 12, 12, 64),
    "8x2048": Attention(8, 2048, 32, 8, 64),
    "4x4096": Attention(4, 4096, 32, 8, 128),
    "1x16384": Attention(1, 16384, 32, 8, 128),
}
PACKED, DOCUMENT = Attention(2, 8192, 32, 8, 128), 512
NORM = {"65536x768": (65536, 768), "16384x4096": (16384, 4096)}
MATVEC = {"4096x4096": (4096, 4096), "28672x4096": (28672, 4096), "4096x14336": (4096, 14336)}
MATRICES = 24  # A matvec is timed over this many, so that none is still in the L2 cache.
DECODE, DEPTH, PREFILL, LONG_ROW = 128, 4096, 2048, 32768

if SMOKE:
    MODELS = {
        name: Shape(256, 1, 4, 2, 256, 512, 2, 32, shape.tied) for name, shape in MODELS.items()
    }
    ATTENTION = dict.fromkeys(ATTENTION, Attention(1, 64, 2, 1, 64))
    PACKED, DOCUMENT = Attention(1, 64, 2, 1, 64), 16
    NORM, MATVEC, MATRICES = dict.fromkeys(NORM, (16, 256)), dict.fromkeys(MATVEC, (32, 256)), 2
    DECODE, DEPTH, PREFILL, LONG_ROW = 8, 64, 32, 64
