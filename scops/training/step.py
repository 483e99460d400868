"""One optimizer step, the same for pretraining, fine-tuning, LoRA and QLoRA.

The model's variables are split by collection into `weights`, which train and are float32, and `frozen`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from model import Transformer
from model.sharding import WHOLE, specs, sum_over_devices
from scops.data import Batch

Variables = dict[str, Any]
Loss = Callable[
    [Transformer, Variables, Batch], Any
]  # a scalar: the sum over the batch's targets, not their mean

FIRST_LOSS_SCALE = 2.0**15
MAX_LOSS_SCALE = 2.0**24
GROWTH_INTERVAL = 2000


class Health(NamedTuple):
    """What the step remembers about non-finite values."""

    updates: jax.Array  # steps that were not skipped
    failures: jax.Array  # skipped steps in a row, less those that a lower loss scale may cure
    loss_scale: jax.Array  # float16 only: it lifts small gradients into range
    since_rescale: jax.Array

    @classmethod
    def initial(cls) -> "Health":
        return cls(jnp.int32(0), jnp.int32(0), jnp.float32(FIRST_LOSS_SCALE), jnp.int32(0))

    def after(self, loss: jax.Array, finite: jax.Array, *, scaled: bool) -> "Health":
        counted = self._replace(
            updates=self.updates + finite, failures=jnp.where(finite, 0, self.failures + 1)
        )
        if not scaled:
            return counted
        grows = finite & (self.since_rescale + 1 >= GROWTH_INTERVAL)
        factor = jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        return counted._replace(
            failures=jnp.where(jnp.isfinite(loss) & (self.loss_scale > 1), 0, counted.failures),
            loss_scale=jnp.clip(self.loss_scale * factor, 1, MAX_LOSS_SCALE),
            since_rescale=jnp.where(finite & ~grows, self.since_rescale + 1, 0),
        )


class TrainState(NamedTuple):
    weights: Variables
    moments: optax.OptState
    health: Health


class Metrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array  # before clipping
    lr: jax.Array
    loss_scale: jax.Array
    skipped: jax.Array
    failures: jax.Array


def cross_entropy(model: Transformer, variables: Variables, batch: Batch) -> Any:
    return model.apply(variables, *batch, method="loss")


@dataclass(frozen=True)
class Step:
    """A pure function from `(state, frozen, batch)` to `(state, metrics)`, with what it closes over."""

    model: Transformer
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule
    clip_norm: float | None = None
    accumulation: int = 1
    loss: Loss = cross_entropy
    mesh: Mesh | None = None

    def initial_state(self, weights: Variables) -> TrainState:
        return TrainState(weights, self.optimizer.init(weights), Health.initial())

    def __call__(
        self, state: TrainState, frozen: Variables, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        scale = state.health.loss_scale if self.scales_loss else jnp.float32(1)
        loss, grads = self.gradients(state.weights, frozen, batch, scale)
        with jax.named_scope("optimizer"):  # `scops profile` goes by this name.
            return self._update(state, loss, grads, scale)

    def _update(
        self, state: TrainState, loss: jax.Array, grads: Variables, scale: jax.Array
    ) -> tuple[TrainState, Metrics]:
        norm = optax.tree.norm(grads) / scale
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)

        # From here on all is elementwise, the skip too, so XLA makes it one pass in place over each weight.
        factor = (
            1 / scale
            if self.clip_norm is None
            else self.clip_norm / jnp.maximum(norm, self.clip_norm) / scale
        )
        updates, moments = self.optimizer.update(
            optax.tree.scale(factor, grads), state.moments, state.weights
        )
        weights = optax.apply_updates(state.weights, updates)
        weights, moments = optax.tree.where(
            finite, (weights, moments), (state.weights, state.moments)
        )

        health = state.health.after(loss, finite, scaled=self.scales_loss)
        metrics = Metrics(
            loss,
            norm,
            jnp.asarray(self.schedule(state.health.updates)),
            scale,
            ~finite,
            health.failures,
        )
        return TrainState(weights, moments, health), metrics

    def gradients(
        self, weights: Variables, frozen: Variables, batch: Batch, scale: jax.Array | float = 1.0
    ) -> tuple[jax.Array, Variables]:
        """The mean loss over the batch's targets, and `scale` times its gradient."""
        targets = jnp.maximum(
            batch.mask.sum(), 1
        )  # Of the whole step, so that no split changes a token's weight.
        return self.over_devices(
            lambda variables, rows: self._accumulate(
                variables[0], variables[1], rows, scale, targets
            ),
            (weights, frozen),
            batch,
            self.mesh and (WHOLE, specs(weights, self.mesh)),
        )

    def total_loss(self, weights: Variables, frozen: Variables, batch: Batch) -> jax.Array:
        return self.over_devices(
            lambda variables, rows: self.summed_loss(variables, {}, rows), weights | frozen, batch
        )

    def over_devices(
        self,
        function: Callable[[Any, Batch], Any],
        variables: Any,
        batch: Batch,
        out_specs: Any = WHOLE,
    ) -> Any:
        """`function(variables, batch)`, which must be a sum over the batch's rows, with each device doing its own."""
        if self.mesh is None:
            return function(variables, batch)
        return sum_over_devices(function, self.mesh, variables, batch, out_specs)

    def _accumulate(
        self,
        weights: Variables,
        frozen: Variables,
        batch: Batch,
        scale: jax.Array | float,
        targets: jax.Array,
    ) -> tuple[jax.Array, Variables]:
        def share(part: Batch) -> tuple[jax.Array, Variables]:
            loss, pull_back = jax.vjp(
                lambda weights: self.summed_loss(weights, frozen, part), weights
            )
            return loss / targets, pull_back(jnp.float32(scale) / targets)[0]

        if self.accumulation == 1:
            return share(batch)
        zeros = (jnp.float32(0), optax.tree.zeros_like(weights))
        return jax.lax.scan(
            lambda total, part: (optax.tree.add(total, share(part)), None), zeros, self.parts(batch)
        )[0]

    def parts(self, batch: Batch) -> Batch:
        """[accumulation, rows, length]"""
        return jax.tree.map(
            lambda rows: rows.reshape(-1, self.accumulation, rows.shape[1]).swapaxes(0, 1), batch
        )

    def summed_loss(self, weights: Variables, frozen: Variables, batch: Batch) -> jax.Array:
        return jnp.asarray(self.loss(self.model, weights | frozen, batch), jnp.float32)

    @property
    def scales_loss(self) -> bool:
        return self.model.dtype == jnp.float16
