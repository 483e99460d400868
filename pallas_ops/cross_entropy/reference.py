"""Each row's cross-entropy and its gradient, in plain JAX."""

import jax
import jax.numpy as jnp


def losses_and_gradients(
    logits: jax.Array, targets: jax.Array, scales: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """-log softmax(logits)[target] for each row, and that row's scale times its gradient."""
    wide = logits.astype(jnp.float32)
    logsumexp = jax.nn.logsumexp(wide, axis=1)
    losses = logsumexp - wide[jnp.arange(len(wide)), targets]
    gradients = jnp.exp(wide - logsumexp[:, None]) - jax.nn.one_hot(targets, logits.shape[1])
    return losses, (gradients * scales[:, None]).astype(logits.dtype)
