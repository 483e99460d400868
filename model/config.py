"""What tells one transformer from another."""

import math
from dataclasses import dataclass

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_SCALINGS = ("linear", "llama3", "yarn", "divisors")
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class RopeScaling:
    """How RoPE's frequencies are slowed to reach past the length that a model was first trained on."""

    type: str
    factor: float = 1.0
    original_length: int = 0  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    attention_factor: float | None = None  # yarn; None is 1 + ln(factor) / 10
    divisors: tuple[float, ...] = ()  # one for each frequency, which is how a GGUF stores llama3

    def __post_init__(self) -> None:
        if self.type not in ROPE_SCALINGS:
            raise ValueError(
                f"RoPE scaling {self.type!r} is not supported; these are: {', '.join(ROPE_SCALINGS)}"
            )
        if not self.factor > 0:
            raise ValueError(f"the RoPE scaling factor must be positive, not {self.factor}")
        if self.type in ("llama3", "yarn") and self.original_length < 1:
            raise ValueError(f"RoPE scaling {self.type!r} needs original_length")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    max_length: int = 2048
    architecture: str = "llama"
    tied_embeddings: bool = True
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise ValueError(
                f"the architecture {self.architecture!r} is not supported; these are: {known}"
            )
        sizes = (
            "vocab_size",
            "width",
            "layers",
            "heads",
            "kv_heads",
            "head_dim",
            "ffn_width",
            "max_length",
        )
        for name in (*sizes, "norm_eps", "rope_theta"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        if self.heads % self.kv_heads:
            raise ValueError(
                f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even, because RoPE turns pairs")
        scaling = self.rope_scaling
        if scaling and scaling.type == "divisors" and len(scaling.divisors) != self.head_dim // 2:
            raise ValueError(
                f"RoPE needs {self.head_dim // 2} divisors, not {len(scaling.divisors)}"
            )

    @property
    def qkv_bias(self) -> bool:
        return self.architecture == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.architecture == "qwen3"

    def flops_per_token(self, length: int, *, frozen: bool = False) -> float:
        """Forward plus backward, with causal attention at half the square and nothing recomputed."""
        attention = 2 * self.width * self.head_dim * (self.heads + self.kv_heads)
        weights = (
            self.layers * (attention + 3 * self.width * self.ffn_width)
            + self.width * self.vocab_size
        )
        return (
            4 if frozen else 6
        ) * weights + 6 * self.layers * self.heads * self.head_dim * length


@dataclass(frozen=True)
class LoraConfig:
    """Each targeted layer computes `W x + alpha / rank * B A x`."""

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] = LORA_TARGETS

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ValueError(f"the LoRA rank must be positive, not {self.rank}")
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"the LoRA alpha must be positive and finite, not {self.alpha}")
        unknown = [target for target in self.targets if target not in LORA_TARGETS]
        if unknown or not self.targets:
            raise ValueError(
                f"the LoRA targets {unknown} match no layer; choose from {', '.join(LORA_TARGETS)}"
            )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
