"""Figures recorded on an H100 80GB HBM3 at 700 W, for the peers that are not run.

jax 0.11.2, torch 2.11.0, cuDNN 9.19, transformers 5.17 and peft 0.21, by the code in this folder. llama.cpp is the
CUDA build in llama-cpp-python 0.3.38, with flash attention and CUDA graphs, without sampling, on the synthetic files.
"""

from benchmarks.shapes import ATTENTION

BYTES_PER_SECOND = 3.0e12  # a copy, read plus written
FLOPS = 687e12  # a bfloat16 matmul, sustained


def _attention(forward: list[float], both: list[float]) -> dict[str, float]:
    passes = {"forward": forward, "both": both}
    return {
        f"attention/{s}/{p}": x
        for p, figures in passes.items()
        for s, x in zip(ATTENTION, figures, strict=True)
    }


RECORDED: dict[str, dict[str, float]] = {
    "cuDNN in PyTorch": _attention([346, 401, 618, 606], [255, 317, 472, 541]),
    "cuDNN in JAX": _attention([266, 335, 532, 579], [215, 277, 436, 536]),
    "FlashAttention-2": _attention([215, 250, 319, 337], [186, 216, 287, 313]),
    "XLA": {  # Backward, the better of the two shapes.
        "norm/65536x768/forward": 2.2, "norm/65536x768/backward": 1.8,
        "norm/16384x4096/forward": 2.2, "norm/16384x4096/backward": 1.8,
    },
    "PyTorch int4": {"matvec/q4_k/4096x4096": 7.6, "matvec/q4_k/28672x4096": 41.6, "matvec/q4_k/4096x14336": 21.3},
    "cuBLAS bf16": {"matvec/q4_k/4096x4096": 16.0, "matvec/q4_k/28672x4096": 82.2, "matvec/q4_k/4096x14336": 44.2},
    "torch.compile": {
        "training/124m/speed": 514_700, "training/124m/memory": 28.4,
        "training/1b/speed": 65_100, "training/1b/memory": 40.5,
    },
    "plain JAX": {
        "training/124m/speed": 466_500, "training/124m/memory": 38.2,
        "training/1b/speed": 64_100, "training/1b/memory": 46.5,
    },
    "transformers + peft": {
        "training/qlora/speed": 7_180, "training/qlora/memory": 29.4,
        "training/qlora-auto/speed": 7_180, "training/qlora-auto/memory": 29.4,
    },
    "llama.cpp": {
        "generation/8b-q4_k_m/decode": 267, "generation/8b-q4_k_m/deep": 245, "generation/8b-q4_k_m/prefill": 10_100,
        "generation/8b-q5_k_m/decode": 248, "generation/8b-q6_k/decode": 240, "generation/1b-q4_k_m/decode": 897,
    },
}  # fmt: skip
