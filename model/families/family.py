"""What a family of models is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str  # a config's `architecture`
    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    mixers: tuple[str, ...] = ("attention",)  # for a config that names none
