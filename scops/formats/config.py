"""What a model's config needs in every format."""

from collections.abc import Mapping

from model import ModelConfig
from model.families import Family
from model.families.fields import Fields

# A damaged file is refused before anything of its size is built.
LIMITS = {"layers": 1024, "head_dim": 4096}


def find_family(name: str, families: Mapping[str, Family]) -> Family:
    if name not in families:
        known = ", ".join(dict.fromkeys(family.name for family in families.values()))
        raise ValueError(f"the architecture {name!r} is not supported; these are: {known}")
    return families[name]


def read_sizes(fields: Fields, keys: Mapping[str, str]) -> dict[str, int]:
    """`keys` gives the format's key for each of a `ModelConfig`'s sizes."""
    sizes: dict[str, int] = {}
    for ours, theirs in keys.items():
        default = _default_size(ours, sizes)
        sizes[ours] = fields.size(theirs, default) if default else fields.size(theirs)
        if sizes[ours] > LIMITS.get(ours, sizes[ours]):
            limit = f"the limit of {LIMITS[ours]:,}"
            raise ValueError(f"{fields.prefix}{theirs}, {sizes[ours]:,}, is past {limit}")
    return sizes


def write_sizes(config: ModelConfig, keys: Mapping[str, str]) -> dict[str, int]:
    return {theirs: getattr(config, ours) for ours, theirs in keys.items()}


def _default_size(name: str, sizes: Mapping[str, int]) -> int | None:
    if name == "head_dim":
        return sizes["width"] // sizes["heads"]
    return sizes["heads"] if name == "kv_heads" else None
