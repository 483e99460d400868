"""The optax optimizer and its learning rate."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from scops.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """From the count of updates made so far to the next one's rate. The first is above 0, the last is the floor."""

    def schedule(count: ArrayLike) -> jax.Array:
        step = jnp.asarray(count, jnp.float32) + 1
        warmed = jnp.minimum(step / max(config.warmup_steps, 1), 1)
        peak_step = max(config.warmup_steps, 1)
        decayed = jnp.clip((step - peak_step) / max(steps - peak_step, 1), 0, 1)
        left = (1 + jnp.cos(jnp.pi * decayed)) / 2 if config.schedule == "cosine" else 1 - decayed
        return config.lr * warmed * (config.final_lr_fraction + (1 - config.final_lr_fraction) * left)

    return schedule


def make_optimizer(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """AdamW, with weight decay on matrices only. Clipping is the step's, which needs the norm anyway."""
    return optax.adamw(
        schedule,
        b1=config.beta1,
        b2=config.beta2,
        eps=config.eps,
        weight_decay=config.weight_decay,
        mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
    )
