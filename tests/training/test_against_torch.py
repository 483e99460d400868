"""The step beside PyTorch's autograd, clipping and AdamW, on transformers' and peft's models."""

import math

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from model import LoraConfig
from scops.config import OptimizerConfig
from scops.formats.hf.config import config_to_hf
from scops.formats.hf.layout import hf_name
from scops.training.optimizer import learning_rate, make_optimizer
from scops.training.step import Step

STEPS = 10
SETTINGS = OptimizerConfig(lr=3e-3, warmup_steps=3, weight_decay=0.5, clip_norm=0.5)


def our_step(model):
    schedule = learning_rate(SETTINGS, STEPS)
    return Step(model, make_optimizer(SETTINGS, schedule), schedule, SETTINGS.clip_norm)


def their_model(torch, transformers, config, params):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config_to_hf(config))
    )
    for path, weight in flatten_dict(params).items():
        model.get_parameter(hf_name(path)).data = torch.tensor(weight)
    return model.float()


def their_steps(torch, model, batches):
    """Yields each step's loss, norm and rate, while the parameters hold unclipped gradients."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": 0.5},
        {"params": [weight for weight in trained if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for step, batch in enumerate(batches, 1):
        lr = 3e-3 * (
            step / 3 if step <= 3 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 3) / 7))
        )
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        logits = model(torch.tensor(batch.tokens).long()).logits
        loss = torch.nn.functional.cross_entropy(
            logits[batch.mask], torch.tensor(batch.targets[batch.mask]).long()
        )
        loss.backward()
        yield (
            loss.item(),
            torch.nn.utils.get_total_norm([weight.grad for weight in trained]).item(),
            lr,
        )
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()


def assert_same_steps(jit, step, weights, frozen, batches, theirs):
    state, run = step.initial_state(weights), jit(step.__call__)
    for batch, expected in zip(batches, theirs, strict=True):
        state, metrics = run(state, frozen, batch)
        np.testing.assert_allclose(
            [metrics.loss, metrics.grad_norm, metrics.lr], expected, rtol=1e-4
        )
        assert metrics.grad_norm > SETTINGS.clip_norm
    return state.weights


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "qwen2")] + ["qwen3"],
)
def test_gradients_match(torch, transformers, quick_jit, random_model, random_batch, architecture):
    (model, weights), batch = random_model(architecture, remat="full"), random_batch(0)
    theirs = their_model(torch, transformers, model.config, weights["params"])
    expected_loss, _, _ = next(their_steps(torch, theirs, [batch]))

    metrics, grads = quick_jit(our_step(model).gradients)(weights, {}, batch)
    loss = metrics["loss"]

    assert loss == pytest.approx(expected_loss, abs=1e-5)
    for path, grad in flatten_dict(grads["params"]).items():
        np.testing.assert_allclose(
            grad, theirs.get_parameter(hf_name(path)).grad, atol=1e-6, rtol=1e-4, err_msg=path
        )


def test_ten_adamw_steps_match(torch, transformers, quick_jit, random_model, random_batch):
    (model, weights), batches = random_model("qwen2"), [random_batch(seed) for seed in range(STEPS)]
    theirs = their_model(torch, transformers, model.config, weights["params"])

    trained = assert_same_steps(
        quick_jit, our_step(model), weights, {}, batches, their_steps(torch, theirs, batches)
    )

    for path, weight in flatten_dict(trained["params"]).items():
        np.testing.assert_allclose(
            weight, theirs.get_parameter(hf_name(path)).detach(), atol=2e-5, err_msg=path
        )


def test_ten_lora_steps_match_peft(
    torch, transformers, peft, quick_jit, random_model, random_batch
):
    lora, batches = LoraConfig(rank=4, alpha=12), [random_batch(seed) for seed in range(STEPS)]
    model, variables = random_model(lora=lora)
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    theirs = peft.get_peft_model(
        their_model(torch, transformers, model.config, variables["params"]), settings
    )

    def twin(path):
        return theirs.get_parameter(
            f"base_model.model.{hf_name(path[:-1])}.lora_{path[-1].upper()}.default.weight"
        )

    for path, weight in flatten_dict(variables["lora"]).items():
        twin(path).data = torch.tensor(weight)
    weights, frozen = {"lora": variables["lora"]}, {"params": variables["params"]}

    trained = assert_same_steps(
        quick_jit, our_step(model), weights, frozen, batches, their_steps(torch, theirs, batches)
    )

    for path, weight in flatten_dict(trained["lora"]).items():
        np.testing.assert_allclose(weight, twin(path).detach(), atol=2e-5, err_msg=path)
