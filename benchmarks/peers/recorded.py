"""Figures recorded on an H100 80GB HBM3 at 700 W, for the peers that are not run.

The versions were jax 0.11.2, torch 2.11.0, cuDNN 9.19, transformers 5.17, peft 0.21, TRL 1.20,
torchao 0.17 and Unsloth 2026.10.9. llama.cpp is the CUDA build in llama-cpp-python 0.3.38, with
flash attention and CUDA graphs, without sampling, on files of random weights in the same shapes
and types.
"""

from benchmarks.shapes import ATTENTION

BYTES_PER_SECOND = 3.0e12  # a copy, read plus written
FLOPS = 687e12  # a bfloat16 matmul, sustained


def _attention(forward: list[float], both: list[float]) -> dict[str, float]:
    """The figures follow the order of ATTENTION, whose last shape not every peer has."""
    return {
        f"attention/{shape}/{passes}": figure
        for passes, figures in {"forward": forward, "both": both}.items()
        for shape, figure in zip(ATTENTION, figures, strict=False)
    }


def _training(run: str, speed: float, memory: float) -> dict[str, float]:
    return {f"training/{run}/speed": speed, f"training/{run}/memory": memory}


def _matvec(*microseconds: float) -> dict[str, float]:
    shapes = "4096x4096", "28672x4096", "4096x14336"
    return {f"matvec/q4_k/{s}": time for s, time in zip(shapes, microseconds, strict=True)}


RECORDED: dict[str, dict[str, float]] = {
    "cuDNN in PyTorch": _attention([346, 401, 618, 606], [255, 317, 472, 541]),
    "cuDNN in JAX": _attention([266, 335, 532, 579, 458], [215, 277, 436, 536, 292]),
    "FlashAttention-2": _attention([215, 250, 319, 337], [186, 216, 287, 313]),
    # These two are as QwenLM/FlashQLA publishes them, from an H200.
    "FLA on an H200": {"delta_rule/8192/forward": 0.47, "delta_rule/8192/both": 1.91},
    "FlashQLA on an H200": {"delta_rule/8192/forward": 0.28, "delta_rule/8192/both": 1.07},
    "XLA": {  # Backward, the better of the two shapes.
        "norm/65536x768/forward": 2.2,
        "norm/65536x768/backward": 1.8,
        "norm/16384x4096/forward": 2.2,
        "norm/16384x4096/backward": 1.8,
    },
    "PyTorch int4": _matvec(7.6, 41.6, 21.3),
    "cuBLAS bf16": _matvec(16.0, 82.2, 44.2),
    "torch.compile": _training("124m", 514_700, 28.4) | _training("1b", 65_100, 40.5),
    "plain JAX": _training("124m", 466_500, 38.2) | _training("1b", 64_100, 46.5),
    "transformers": _training("experts", 150_600, 28.9),
    "torchao": _training("1b-fp8", 72_200, 32.7),
    "TRL": {"grpo/8b/step": 59.6, "grpo/8b/memory": 21.7},
    "Unsloth": _training("qlora", 10_660, 8.0)
    | _training("qlora-auto", 10_660, 8.0)
    | _training("qlora-offload", 10_660, 8.0),
    "transformers + peft": _training("qlora", 7_180, 29.4) | _training("qlora-auto", 7_180, 29.4),
    "peft + Liger + FLA": _training("qlora-9b", 6_560, 21.8)
    | _training("qlora-27b", 2_220, 60.0)
    | _training("qlora-35b", 6_240, 68.5),
    "llama.cpp": {
        "generation/8b-q4_k_m/decode": 267,
        "generation/8b-q4_k_m/portable": 267,
        "generation/8b-q4_k_m/deep": 245,
        "generation/8b-q4_k_m/prefill": 10_100,
        "generation/8b-q5_k_m/decode": 248,
        "generation/8b-q6_k/decode": 240,
        "generation/1b-q4_k_m/decode": 897,
        "generation/9b-q4_k_m/decode": 229,
        "generation/9b-q4_k_m/prefill": 7_770,
        "generation/27b-q4_k_m/decode": 81,
        "generation/27b-q4_k_m/prefill": 2_900,
        "streams/8b-q4_k_m/base-16": 2_960,
        "streams/8b-q4_k_m/base-64": 4_140,
        "streams/8b-q4_k_m/base-256": 5_020,
        "generation/35b-q4_k_m/decode": 253,
        "generation/35b-q4_k_m/prefill": 10_800,
        "generation/31b-q4_k_m/decode": 76,
        "generation/31b-q4_k_m/prefill": 2_580,
        "generation/26b-q4_k_m/decode": 233,
        "generation/26b-q4_k_m/prefill": 11_200,
        "streams/8b-q4_k_m/portable-64": 4_140,
        "streams/35b-q4_k_m/base-16": 1_350,
        "streams/35b-q4_k_m/base-64": 2_040,
        "streams/9b-q4_k_m/base-16": 2_330,
        "streams/9b-q4_k_m/base-64": 1_490,
    },
}
