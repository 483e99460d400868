"""`pallas_ops` in another Flax model: an NNX encoder learns if a sequence repeats its first token.

The ops are plain differentiable functions: Pallas kernels on a Hopper GPU, and XLA on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pallas_ops import flash_attention, rms_norm

SYMBOLS, LENGTH, HEADS, HEAD_DIM = 8, 6, 2, 64
WIDTH = HEADS * HEAD_DIM
DTYPE = (
    jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
)  # The kernels take 16-bit floats.


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(SYMBOLS, WIDTH, dtype=DTYPE, rngs=rngs)
        self.gains = nnx.Param(jnp.ones((2, WIDTH)))
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, HEAD_DIM), dtype=DTYPE, rngs=rngs)
        self.hidden = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, tokens):
        stream = self.embed(tokens)
        q, k, v = jnp.unstack(self.qkv(rms_norm(stream, self.gains[0])), axis=2)
        mixed = flash_attention(q, k, v, causal=False).reshape(stream.shape)
        normed, stream = rms_norm(
            mixed, self.gains[1], residual=stream
        )  # The add and the norm are one kernel.
        return self.head(nnx.gelu(self.hidden(normed[:, 0])))


@nnx.jit
def update(model, optimizer, tokens, labels):
    def loss(model):
        logits = model(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    grads, logits = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return (logits.argmax(axis=1) == labels).mean()


model, rng = Encoder(nnx.Rngs(0)), np.random.default_rng(0)
optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
for step in range(201):
    tokens = rng.integers(SYMBOLS, size=(64, LENGTH))
    accuracy = update(
        model, optimizer, tokens, (tokens[:, 1:] == tokens[:, :1]).any(axis=1).astype(int)
    )
    if step % 50 == 0:
        print(f"step {step}: accuracy {accuracy:.2f}")
