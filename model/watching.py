"""Whether a caller looks inside the model, which must then call each of its modules."""

import flax.linen as nn
from flax.linen.module import _global_interceptor_stack as interceptors


def is_watched(module: nn.Module) -> bool:
    """By `nn.intercept_methods` or `capture_intermediates`."""
    return bool(interceptors) or module.is_mutable_collection("intermediates")
