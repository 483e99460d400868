import dataclasses

import jax
import numpy as np
import optax
import pytest

from model import LoraConfig
from scops.training.step import Step


def test_dropout_zeroes_inputs_and_scales_up_the_rest():
    keys = jax.random.split(jax.random.key(0), 2)
    kept = LoraConfig(dropout=0.25).narrow(np.ones((2, 500, 8), "f4"), np.eye(8, dtype="f4"), keys)
    assert np.unique(kept) == pytest.approx([0, 4 / 3])
    assert kept.mean() == pytest.approx(1, abs=0.02) and (kept[0] != kept[1]).any()


@pytest.mark.slow
def test_masks_change_with_the_step_but_not_with_accumulation_and_validation_has_none(
    random_model, random_batch
):
    model, variables = random_model(layers=1, lora=LoraConfig(2, dropout=0.5))
    step, batch = Step(model, optax.sgd(1), lambda _: 1), random_batch(0)
    arguments = {"lora": variables["lora"]}, {"params": variables["params"]}, batch, 1.0

    whole = jax.jit(step.gradients)
    first, second = whole(*arguments, 0), whole(*arguments, 1)
    split = jax.jit(dataclasses.replace(step, accumulation=2).gradients)(*arguments, 0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, split)
    assert abs(first[0]["loss"] - second[0]["loss"]) > 1e-3

    plain = dataclasses.replace(step, model=model.clone(lora=LoraConfig(2)))
    assert jax.jit(step.evaluate)(variables, batch) == jax.jit(plain.evaluate)(variables, batch)
