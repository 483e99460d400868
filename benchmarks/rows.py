"""Every row: the job that measures it, its peers, and its limit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from benchmarks.peers.recorded import BYTES_PER_SECOND, FLOPS, RECORDED
from benchmarks.runner import Job
from benchmarks.shapes import ATTENTION, DELTA_RULE, DEPTH, MATVEC, MODELS, NORM, PREFILL, SMOKE
from benchmarks.synthetic import bytes_per_token, matrix_bytes
from benchmarks.training import shape_of


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    job: Job
    limit: float | None = None
    peers: Mapping[str, Job | None] = field(
        default_factory=dict
    )  # one with no job is only recorded
    baseline: str | None = None  # another row of ours to compare with


def generation() -> Iterator[Row]:
    def limit(model: str, depth: int = 0) -> float:
        size, mix = model.split("-")
        return BYTES_PER_SECOND / (
            bytes_per_token(MODELS[size], mix) + MODELS[size].cache_bytes(depth)
        )

    def speed(model: str, group: str, memory: int = 11) -> Job:
        return Job("generation:speed", (model, group), memory)

    def prefill(size: str) -> float:
        return FLOPS / (2 * MODELS[size].layer_weights + MODELS[size].attention_flops(PREFILL))

    model = "8b-q4_k_m"
    at = f"generation/{model}"
    llama_cpp = {"llama.cpp": None}
    yield Row(f"{at}/decode", "tokens/s", speed(model, "short"), limit(model), llama_cpp)
    yield Row(f"{at}/deep", "tokens/s", speed(model, "long", 14), limit(model, DEPTH), llama_cpp)
    yield Row(f"{at}/prefill", "tokens/s", speed(model, "long", 14), prefill("8b"), llama_cpp)
    yield Row(
        f"{at}/top-p", "tokens/s", speed(model, "short"), limit(model), baseline=f"{at}/decode"
    )
    yield Row(
        f"{at}/batch-8",
        "tokens/s",
        speed(model, "batch"),
        8 * limit(model),
        baseline=f"{at}/decode",
    )
    yield Row(
        f"{at}/adapter", "tokens/s", speed(model, "adapter"), limit(model), baseline=f"{at}/decode"
    )
    job = speed(model, "long-cache")
    yield Row(f"{at}/long-cache", "tokens/s", job, limit(model), baseline=f"{at}/decode")
    yield Row(f"{at}/xla", "tokens/s", speed(model, "xla", 16), limit(model))
    yield Row(f"{at}/portable", "tokens/s", speed(model, "portable"), limit(model), llama_cpp)
    if not SMOKE:
        yield Row(
            f"{at}/triton", "tokens/s", speed(model, "triton"), limit(model), baseline=f"{at}/xla"
        )
    for other, memory in {"8b-q5_k_m": 12, "8b-q6_k": 14, "1b-q4_k_m": 4, "8b-bf16": 24}.items():
        peers = {} if other == "8b-bf16" else llama_cpp
        yield Row(
            f"generation/{other}/decode",
            "tokens/s",
            speed(other, "short", memory),
            limit(other),
            peers,
        )

    cold = Job("generation:start", (model, "cold"), 10, after=Job("generation:write", (model,), 1))
    warm = Job("generation:start", (model, "warm"), after=cold)
    yield Row(f"{at}/first_token_cold", "s", cold)
    yield Row(f"{at}/first_token_warm", "s", warm)
    yield Row(f"{at}/memory", "x file", warm)

    for size, memory in {"27b": 24, "9b": 12, "35b": 24, "31b": 24, "26b": 20}.items():
        model = f"{size}-q4_k_m"
        job = speed(model, "short", memory)
        yield Row(f"generation/{model}/decode", "tokens/s", job, limit(model), llama_cpp)
        yield Row(f"generation/{model}/prefill", "tokens/s", job, prefill(size), llama_cpp)
    job = speed("9b-mixed", "short", 12)
    baseline = "generation/9b-q4_k_m/decode"
    yield Row("generation/9b-mixed/decode", "tokens/s", job, limit("9b-mixed"), baseline=baseline)
    yield Row(
        "generation/9b-mixed/memory", "x file", Job("generation:start", ("9b-mixed", "warm"), 12)
    )


def streams() -> Iterator[Row]:
    def steady(model: str, case: str, memory: int) -> Job:
        return Job("streams:steady", (model, case), memory)

    counts = {"8b-q4_k_m": {16: 9, 64: 12, 256: 22}, "9b-q4_k_m": {16: 11, 64: 16}}
    counts["35b-q4_k_m"] = {16: 25, 64: 31}
    for model, memories in counts.items():
        for count, memory in memories.items():
            case = f"base-{count}"
            job = steady(model, case, memory)
            yield Row(f"streams/{model}/{case}", "tokens/s", job, None, {"llama.cpp": None})
    at, job = "streams/35b-q4_k_m", steady("35b-q4_k_m", "base-64", 31)
    for case, unit in {"read-16": "%", "read-64": "%", "busiest-64": "x mean"}.items():
        yield Row(f"{at}/{case}", unit, job)
    model = "8b-q4_k_m"
    at = f"streams/{model}"
    job = steady(model, "adapters", 14)
    yield Row(f"{at}/adapters-64", "tokens/s", job, baseline=f"{at}/base-64")
    job = Job("streams:steady", (model, "portable-64"), 12)
    yield Row(f"{at}/portable-64", "tokens/s", job, None, {"llama.cpp": None})
    yield Row(f"{at}/requests", "s", Job("streams:requests", (model,), 48))
    cold = Job("streams:chat", (model, "cold"), 10, after=Job("generation:write", (model,), 1))
    warm = Job("streams:chat", (model, "warm"), after=cold)
    yield Row(f"{at}/chat_ready_cold", "s", cold)
    yield Row(f"{at}/chat_ready_warm", "s", warm)
    yield Row(f"{at}/turn", "ms", warm)


def speculation() -> Iterator[Row]:
    at = "speculation/8b-q4_k_m"
    for depth, memory in {"short": 11, "deep": 14}.items():
        job = Job("speculation:verify", ("8b-q4_k_m", depth), memory)
        yield Row(f"{at}/{depth}/step", "ms", job)
        yield Row(f"{at}/{depth}/round", "ms", job, baseline=f"{at}/{depth}/step")
    job = Job("speculation:ngram", (), 3)
    for task in "edit", "retell", "prose":
        at = f"speculation/smollm2/{task}"
        yield Row(f"{at}/plain", "tokens/s", job)
        yield Row(f"{at}/ngram", "tokens/s", job, baseline=f"{at}/plain")


def grpo() -> Iterator[Row]:
    job, peers = Job("rollouts:grpo", ("8b",), 18), {"TRL": Job("peers.trl_peer:grpo", ("8b",), 34)}
    yield Row("grpo/8b/step", "s", job, None, peers)
    yield Row("grpo/8b/memory", "GiB", job, None, peers)


def serving() -> Iterator[Row]:
    at, job = "serving/8b-q4_k_m", Job("serving:serve", ("8b-q4_k_m",), 18)
    yield Row(f"{at}/engine", "tokens/s", job)
    yield Row(f"{at}/throughput", "tokens/s", job, baseline=f"{at}/engine")
    yield Row(f"{at}/first_token", "ms", job)
    yield Row(f"{at}/pause", "ms", job)


def training() -> Iterator[Row]:
    peft = Job("peers.torch_peer:lora", ("8b",), 35)
    peers: dict[str, Mapping[str, Job | None]] = {
        "qlora": {"Unsloth": None, "transformers + peft": peft},
        "qlora-auto": {"Unsloth": None, "transformers + peft": peft},
        "qlora-offload": {"Unsloth": None},
        "1b-fp8": {"torchao": Job("peers.torch_peer:train", ("1b", "fp8"), 44)},
        "qlora-9b": {"peft + Liger + FLA": None},
        "qlora-27b": {"peft + Liger + FLA": None},
        "qlora-35b": {"peft + Liger + FLA": None},
        "experts": {"transformers": Job("peers.torch_peer:experts", ("experts",), 60)},
    }
    for size, memory in {"124m": 32, "1b": 44}.items():
        plain = Job(
            "peers.jax_peer:train", (size,), after=Job("peers.jax_peer:rehearse", (size,), 20)
        )
        peers[size] = {
            "torch.compile": Job("peers.torch_peer:train", (size,), memory),
            "plain JAX": plain,
        }

    in_bfloat16 = {"1b-fp8": "training/1b/speed", "qlora-fp8": "training/qlora-auto/speed"}

    def train(run: str, memory: int) -> Job:
        return Job("training:train", (run,), after=Job("training:rehearse", (run,), memory))

    def limit(run: str) -> float | None:
        if run in in_bfloat16:
            return None
        return FLOPS / shape_of(run).flops_per_token(frozen=run.startswith("qlora"))

    rehearsals = {"124m": 7, "1b": 20, "qlora": 11, "qlora-auto": 11, "qlora-long": 13}
    rehearsals |= {"qlora-9b": 12, "qlora-27b": 24, "qlora-27b-row": 24, "qlora-31b": 24}
    rehearsals |= {"qlora-35b": 24, "qlora-35b-routed": 40, "experts": 16}
    rehearsals |= {"1b-fp8": 20, "qlora-fp8": 11, "qlora-offload": 11, "qlora-longer": 15}
    for run, memory in rehearsals.items():
        job = train(run, memory)
        assert job.after
        own, baseline = peers.get(run, {}), in_bfloat16.get(run)
        yield Row(f"training/{run}/speed", "tokens/s", job, limit(run), own, baseline)
        yield Row(f"training/{run}/memory", "GiB", job, None, own)
        yield Row(f"training/{run}/compiled_cold", "s", job.after)
        yield Row(f"training/{run}/first_step_warm", "s", job)
        if shape_of(run).experts.total:
            yield Row(f"training/{run}/busiest", "x mean", job)
    job = train("qlora-dpo", 11)
    yield Row("training/qlora-dpo/speed", "tokens/s", job, baseline="training/qlora/speed")
    yield Row("training/qlora-dpo/memory", "GiB", job)
    run = "124m-deterministic"
    yield Row(
        f"training/{run}/speed",
        "tokens/s",
        train(run, 7),
        limit(run),
        baseline="training/124m/speed",
    )


def attention() -> Iterator[Row]:
    job = Job("kernels:attention", (), 9)
    peers = {
        "cuDNN in PyTorch": Job("peers.torch_peer:attention", ("CUDNN_ATTENTION",), 6),
        "FlashAttention-2": Job("peers.torch_peer:attention", ("FLASH_ATTENTION",), 6),
        "cuDNN in JAX": Job("peers.jax_peer:attention", (), 9),
    }
    for passes in ("forward", "both"):
        for shape in ATTENTION:
            name = f"attention/{shape}/{passes}"
            own = {who: peer for who, peer in peers.items() if name in RECORDED[who]}
            yield Row(name, "TFLOP/s", job, FLOPS / 1e12, own)
    job = Job("kernels:packing", (), 4)
    yield Row("attention/packed/causal", "ms", job)
    yield Row("attention/packed/documents", "ms", job, baseline="attention/packed/causal")
    job = Job("kernels:window", (), 12)
    for at in (f"window/{dim}/{passes}" for dim in (128, 256) for passes in ("forward", "both")):
        yield Row(f"{at}/causal", "ms", job)
        yield Row(f"{at}/window", "ms", job, baseline=f"{at}/causal")


def delta_rule() -> Iterator[Row]:
    job = Job("kernels:delta_rule", (), 8)
    peers = {"FLA on an H200": None, "FlashQLA on an H200": None}
    for passes in ("forward", "both"):
        for shape in DELTA_RULE:
            yield Row(f"delta_rule/{shape}/{passes}", "ms", job, None, peers)


def norm() -> Iterator[Row]:
    job, peers = Job("kernels:norm", (), 17), {"XLA": Job("kernels:norm", ("xla",), 17)}
    for passes in ("forward", "backward"):
        for shape in NORM:
            yield Row(f"norm/{shape}/{passes}", "TB/s", job, BYTES_PER_SECOND / 1e12, peers)


def matvec() -> Iterator[Row]:
    job = Job("kernels:matvec", (), 17)
    kinds = {"PyTorch int4": ("int4", 4), "cuBLAS bf16": ("bf16", 11)}
    peers = {
        who: None if SMOKE else Job("peers.torch_peer:matvec", (kind,), gib)
        for who, (kind, gib) in kinds.items()
    }
    for kind in ("q4_k", "q5_k", "q6_k"):
        for name, shape in MATVEC.items():
            limit = matrix_bytes(*shape, kind.upper()) / BYTES_PER_SECOND * 1e6
            yield Row(f"matvec/{kind}/{name}", "us", job, limit, peers if kind == "q4_k" else {})


def quantize() -> Iterator[Row]:
    job = Job("quantize:quantize", ("q4_k_m",), 12)
    yield Row("quantize/8b-q4_k_m/time", "s", job)
    yield Row("quantize/8b-q4_k_m/memory", "GiB", job)


def export() -> Iterator[Row]:
    model = "35b-q4_k_m"
    job = Job("export:merged", (model,), 28, after=Job("generation:write", (model,), 1))
    yield Row(f"export/{model}/time", "s", job)
    yield Row(f"export/{model}/host_memory", "x file", job)


def limits() -> Iterator[Row]:
    """How this card compares with the one on which the limits were recorded."""
    job = Job("peers.torch_peer:limits", (), 6)
    yield Row("limits/copy", "TB/s", job, BYTES_PER_SECOND / 1e12)
    yield Row("limits/matmul", "TFLOP/s", job, FLOPS / 1e12)


ROWS = [
    row
    for suite in (
        generation,
        streams,
        speculation,
        serving,
        training,
        grpo,
        attention,
        delta_rule,
        norm,
        matvec,
        quantize,
        export,
        limits,
    )
    for row in suite()
]
