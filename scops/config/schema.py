"""Every setting, with its default and its range. docs/config.md explains each."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from model import LoraConfig, ModelConfig, RopeScaling
from model.transformer import REMAT_LEVELS
from scops.errors import UserError


class SettingError(UserError):
    """A value that its key does not take. The reader of a file adds the line that holds `key`."""

    def __init__(self, key: str, complaint: str) -> None:
        super().__init__(f"{key} {complaint}")
        self.key = key


@dataclass(frozen=True)
class _Checks:
    """Checks on the values of one section. None, where the type allows it, passes them all."""

    section: object
    prefix: str

    def require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SettingError(
                self.prefix + name, f"must be {wanted}, not {getattr(self.section, name)!r}"
            )

    def positive(self, *names: str) -> None:
        for name in names:
            self.require(
                name, (value := getattr(self.section, name)) is None or value > 0, "more than 0"
            )

    def not_negative(self, *names: str) -> None:
        for name in names:
            self.require(name, getattr(self.section, name) >= 0, "0 or more")

    def below_one(self, *names: str) -> None:
        for name in names:
            self.require(name, 0 <= getattr(self.section, name) < 1, "at least 0 and less than 1")

    def one_of(self, name: str, *choices: str) -> None:
        self.require(name, getattr(self.section, name) in choices, f"one of {', '.join(choices)}")


@dataclass(frozen=True)
class ModelSection:
    """Either a `source` to start from, or the shape of a new model."""

    source: str | None = None
    quantize: str | None = None
    kernels: str = "auto"
    tokenizer: str | None = None
    adapter: str | None = None
    chat_template: str | None = None

    architecture: str | None = None
    vocab_size: int | None = None
    width: int | None = None
    layers: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    ffn_width: int | None = None
    max_length: int | None = None
    tied_embeddings: bool | None = None
    norm_eps: float | None = None
    rope_theta: float | None = None
    rope_scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        check = _Checks(self, "model.")
        check.one_of("kernels", "auto", "pallas", "triton", "xla")
        if self.source is not None:
            for name in self._shape:
                raise SettingError(
                    f"model.{name}",
                    "cannot be set together with model.source, which fixes the shape",
                )
            return
        if self.adapter is not None:
            raise SettingError("model.adapter", "needs the model.source that it adapts")
        if missing := [name for name in ("width", "layers", "heads") if name not in self._shape]:
            raise SettingError(
                "model", f"needs a source to start from, or a new model's {', '.join(missing)}"
            )
        if self.vocab_size is None and self.tokenizer is None:
            raise SettingError(
                "model", "needs a tokenizer, or a vocab_size for the one that will be trained"
            )
        check.positive(
            "vocab_size",
            "width",
            "layers",
            "heads",
            "kv_heads",
            "head_dim",
            "ffn_width",
            "max_length",
        )
        self.new_model(vocab_size=1, max_length=1)

    def new_model(self, *, vocab_size: int, max_length: int) -> ModelConfig:
        """The shape of a new model. The arguments stand in for the keys of the same names if those are unset."""
        shape: dict[str, Any] = {"vocab_size": vocab_size, "max_length": max_length} | self._shape
        width, heads = shape["width"], shape["heads"]
        if self.head_dim is None and width % heads:
            raise SettingError(
                "model.width", f"({width}) must be a multiple of model.heads ({heads})"
            )
        usual = {
            "kv_heads": heads,
            "head_dim": width // heads,
            "ffn_width": -(-8 * width // (3 * 256)) * 256,
        }
        try:
            return ModelConfig(**usual | shape)
        except ValueError as error:
            raise SettingError("model", f"is not valid: {error}") from None

    @property
    def _shape(self) -> dict[str, Any]:
        names = [known.name for known in dataclasses.fields(ModelConfig)]
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}


@dataclass(frozen=True)
class DataConfig:
    train: str | list[str]
    valid: str | list[str] | None = None
    seq_len: int = 2048
    valid_fraction: float = 0.01
    fields: dict[str, str] = field(default_factory=dict)
    cache: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check = _Checks(self, "data.")
        check.require("train", bool(self.train), "a file, a folder, a glob or a list of them")
        check.positive("seq_len")
        check.below_one("valid_fraction")


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    accumulation: int = 1
    dtype: str = "auto"
    remat: str = "auto"
    deterministic: bool = False
    log_every: int = 10
    valid_every: int = 500
    valid_batches: int = 20
    sample_prompts: str | list[str] | None = None
    sample_tokens: int = 64

    def __post_init__(self) -> None:
        check = _Checks(self, "train.")
        check.positive(
            "steps",
            "epochs",
            "batch_size",
            "accumulation",
            "log_every",
            "valid_every",
            "sample_tokens",
        )
        check.not_negative("valid_batches")
        check.one_of(
            "dtype", "auto", "float32", "bfloat16", "float16", "f32", "bf16", "f16", "fp32", "fp16"
        )
        check.one_of("remat", "auto", *REMAT_LEVELS)
        divides = self.batch_size % self.accumulation == 0
        check.require("accumulation", divides, f"a divisor of train.batch_size ({self.batch_size})")
        if self.steps is not None and self.epochs is not None:
            raise SettingError(
                "train.epochs", "and train.steps both set the run's length; keep one"
            )


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "adamw"
    lr: float = 3e-4
    warmup_steps: int = 100
    schedule: str = "cosine"
    final_lr_fraction: float = 0.1
    weight_decay: float = 0.1
    clip_norm: float | None = 1.0
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8

    def __post_init__(self) -> None:
        check = _Checks(self, "optimizer.")
        check.one_of("name", "adamw", "muon")
        check.one_of("schedule", "cosine", "linear")
        check.positive("lr", "clip_norm", "eps")
        check.not_negative("warmup_steps", "weight_decay")
        check.below_one("beta1", "beta2")
        check.require("final_lr_fraction", 0 <= self.final_lr_fraction <= 1, "from 0 to 1")


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = 500
    keep: int = 2

    def __post_init__(self) -> None:
        _Checks(self, "checkpoint.").positive("every", "keep")


@dataclass(frozen=True)
class MeshConfig:
    """How many devices lie along each axis; -1 is as many as are left."""

    data: int = -1
    fsdp: int = 1

    def __post_init__(self) -> None:
        for name in ("data", "fsdp"):
            _Checks(self, "mesh.").require(
                name, (size := getattr(self, name)) > 0 or size == -1, "-1 or more than 0"
            )


@dataclass(frozen=True, kw_only=True)
class Config:
    out: str = "runs/run"
    seed: int = 0
    model: ModelSection
    lora: LoraConfig | None = None
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()

    def __post_init__(self) -> None:
        check = _Checks(self, "")
        check.require("out", bool(self.out), "a folder")
        check.require("seed", 0 <= self.seed < 2**32, "from 0 to 2^32 - 1")
        if self.lora is not None and self.model.source is None:
            raise SettingError("lora", "needs a model.source to adapt")
        if self.lora is None and self.model.quantize is not None:
            raise SettingError(
                "model.quantize", "freezes the weights, so it needs a lora section to train"
            )
