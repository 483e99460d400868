"""RMSNorm in plain JAX."""

import jax
import jax.numpy as jnp


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * inverse_rms(wide, eps) * gain.astype(jnp.float32)).astype(x.dtype)


def inverse_rms(x: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
