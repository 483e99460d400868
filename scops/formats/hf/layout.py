"""Hugging Face's names for the parameters."""

from scops.formats.parameters import ParamPath


def hf_name(path: ParamPath) -> str:
    """`("layers_0", "mlp", "up_proj", "weight")` is `model.layers.0.mlp.up_proj.weight`."""
    name = ".".join(path).replace("layers_", "layers.")
    return name if path[0] == "lm_head" else f"model.{name}"
