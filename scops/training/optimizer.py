"""The optax optimizer and its learning rate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from scops.config import OptimizerConfig

type Optimizer = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
)


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """From the count of updates made so far to the next one's rate.

    The first rate is above 0, that of step `warmup_steps` is the peak, and the last is the floor.
    """
    peak_step = max(config.warmup_steps, 1)
    decay_steps = max(steps - peak_step, 1)
    warmup = optax.linear_schedule(config.lr / peak_step, config.lr, peak_step - 1)
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(config.lr, decay_steps, config.final_lr_fraction)
    else:
        decay = optax.linear_schedule(config.lr, config.lr * config.final_lr_fraction, decay_steps)
    return optax.join_schedules([warmup, decay], [peak_step - 1])


def make_optimizer(
    config: OptimizerConfig, schedule: optax.Schedule
) -> optax.GradientTransformation:
    """Vectors get no weight decay. Clipping is left to the step, which needs the norm anyway."""
    adamw = optax.adamw(
        schedule,
        b1=config.beta1,
        b2=config.beta2,
        eps=config.eps,
        weight_decay=config.weight_decay,
        mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
    )
    if config.name == "adamw":
        return adamw
    # Updates of about the size of AdamW's, so that one learning rate serves both.
    muon = optax.contrib.muon(schedule, weight_decay=config.weight_decay, consistent_rms=0.2)
    return optax.partition(
        {"muon": muon, "adamw": adamw}, lambda weights: jax.tree.map_with_path(_group, weights)
    )


def choose_optimizer(
    config: OptimizerConfig, steps: int, own: Optimizer | None
) -> tuple[optax.GradientTransformation, optax.Schedule]:
    """With the learning rate to log, which is unknown for an optimizer that comes ready-made."""
    schedule = learning_rate(config, steps)
    if own is None:
        return make_optimizer(config, schedule), schedule
    return (own(schedule), schedule) if callable(own) else (own, lambda count: jnp.nan)


def _group(path: jax.tree_util.KeyPath, weight: jax.Array) -> str:
    """Muon is for the maps between hidden states: not the embedding, the head or a convolution."""
    name = jax.tree_util.keystr(path)
    is_map = weight.ndim == 2 and "layers_" in name and "conv1d" not in name
    return "muon" if is_map else "adamw"
