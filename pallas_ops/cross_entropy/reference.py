"""Each row's cross-entropy and its gradient, in plain JAX."""

import jax
import jax.numpy as jnp


def losses_and_gradients(
    logits: jax.Array, targets: jax.Array, gains: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """-log softmax(logits)[target] for each row, and that row's gain times its gradient."""
    wide = logits.astype(jnp.float32)
    log_totals = jax.nn.logsumexp(wide, axis=1)
    gradients = jnp.exp(wide - log_totals[:, None]) - jax.nn.one_hot(targets, logits.shape[1])
    return log_totals - wide[jnp.arange(len(wide)), targets], (gradients * gains[:, None]).astype(
        logits.dtype
    )
