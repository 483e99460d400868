"""The float types that a user can name."""

import jax
import jax.numpy as jnp

from scops.errors import UserError

SHORT_NAMES = {"float32": ("fp32", "f32"), "bfloat16": ("bf16",), "float16": ("fp16", "f16")}


def resolve_dtype(name: str) -> jnp.dtype:
    """`auto` is float32 on a CPU and bfloat16 on an accelerator."""
    if name.lower() == "auto":
        return jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")
    for full, short in SHORT_NAMES.items():
        if name.lower() in (full, *short):
            return jnp.dtype(full)
    raise UserError(f"unknown dtype {name!r}; choose from auto, {', '.join(SHORT_NAMES)}")
