"""RMSNorm, fused with the residual add."""

from typing import Any

import jax

from pallas_ops.norm import reference


def rms_norm(
    x: jax.Array, gain: jax.Array, *, residual: jax.Array | None = None, eps: float = 1e-6, implementation: str = "auto"
) -> Any:
    if residual is None:
        return reference.rms_norm(x, gain, eps)
    return reference.rms_norm(x + residual, gain, eps), x + residual
