"""A training loop of your own, on Scops's model and data: python examples/custom_loop.py [STEPS]"""

import sys

import jax
import optax

import scops
from model import ModelConfig, Transformer
from scops.config import DataConfig
from scops.data import open_dataset, train_tokenizer
from scops.formats import resolve_dtype

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300

data = DataConfig("builtin:python-docs", seq_len=64)
tokenizer = train_tokenizer(data, vocab_size=1024)
dataset, _ = open_dataset(data, tokenizer, seed=0)

shape = ModelConfig(
    tokenizer.vocab_size, width=128, layers=2, heads=2, kv_heads=2, head_dim=64, ffn_width=256
)
transformer = Transformer(shape, resolve_dtype("auto"))
variables = jax.jit(transformer.initial_variables)(jax.random.key(0))
optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
moments = optimizer.init(variables)


@jax.jit(donate_argnums=(0, 1))
def update(variables, moments, batch):
    def mean_loss(variables):
        return transformer.apply(variables, *batch, method="loss") / batch.mask.sum()

    loss, grads = jax.value_and_grad(mean_loss)(variables)
    updates, moments = optimizer.update(grads, moments, variables)
    return optax.apply_updates(variables, updates), moments, loss


for step in range(steps):
    variables, moments, loss = update(variables, moments, dataset.batch(step, batch_size=8))
    if step % 50 == 0 or step == steps - 1:
        print(f"step {step + 1}: loss {loss:.3f}")

model = scops.Model(transformer, variables, tokenizer)
print("The for statement" + model.generate("The for statement", max_tokens=40, temperature=0.7))
