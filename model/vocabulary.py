"""The embedding and the head: the matrices that have a row for each token."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from model.layers import Linear
from pallas_ops import weights
from pallas_ops.precision import dense_matmul


class Vocabulary(Linear):
    """An adapter's `rows` stand in for those of its tokens, and its B A is added to all."""

    tied_to: Linear | None = None  # for a head that shares the embedding's matrix

    def setup(self) -> None:
        super().setup()
        lora = self.spec.lora
        self.ids = np.array(lora.tokens if lora else (), np.int32)
        if self.is_saved or not self.ids.size:
            self.rows = None
        elif self.tied_to:
            self.rows = self.tied_to.rows
        else:
            normal = nn.initializers.normal(self.init_std)
            self.rows = self.stored("rows", normal, len(self.ids), self.inputs, collection="lora")

    def matrix(self) -> weights.Weight:
        if self.tied_to is None:
            return super().matrix()
        shared = self.tied_to.weight
        return self.variable("lora", "weight", lambda: shared).value if self.is_saved else shared

    def lookup(self, tokens: jax.Array) -> jax.Array:
        x = weights.take(self.weight, tokens, self.spec.dtype)
        if self.rows is not None:
            slots = jnp.full(self.outputs, -1).at[self.ids].set(np.arange(len(self.ids)))[tokens]
            x = jnp.where(slots[..., None] < 0, x, weights.take(self.rows, slots, x.dtype))
        if lora := self.adapter:
            narrow = self.own(weights.take(self.b, tokens, x.dtype))
            x += dense_matmul(narrow, self.a.T * lora.scale)
        if self.spec.config.family.scaled_embedding:
            x = (x.astype(jnp.float32) * self.inputs**0.5).astype(x.dtype)
        return x

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if self.rows is not None:
            y = y.at[..., self.ids].set(dense_matmul(x, self.rows))
        return super().finish(x, y)

    @property
    def keeps_adapter_apart(self) -> bool:
        return self.rows is not None or super().keeps_adapter_apart

    def operands(self, x: jax.Array) -> tuple[jax.Array, weights.Weight]:
        """An input and a matrix whose plain product is `self(x)`, for the fused loss."""
        matrix = self.weight
        if self.rows is not None:
            matrix = weights.dense(matrix, x.dtype).at[self.ids].set(self.rows.astype(x.dtype))
        if lora := self.adapter:
            # B goes beside the matrix. Added to it, a small B A would be rounded away in 16 bits.
            b = (self.b * lora.scale).astype(x.dtype)
            matrix = jnp.concatenate([weights.dense(matrix, x.dtype), b], axis=-1)
            x = jnp.concatenate([x, lora.narrow(x, self.a, self.dropout_keys)], axis=-1)
        return x, matrix
