"""DPO from its files to its gradients, beside TRL's trainer on the same rows."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from scops.config import load_config
from scops.errors import UserError
from scops.formats.hf.layout import hf_name
from scops.training import train
from scops.training.job import prepare
from tests.conftest import oracle
from tests.tiny_models import TEMPLATE

TEXTS = [
    {"prompt": "the work" + " and" * n, "chosen": " is free" * (n % 3 + 1), "rejected": f" of {n}"}
    for n in range(7)
]
CHATS = [
    {
        side: [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row[side].strip()},
        ]
        for side in ("chosen", "rejected")
    }
    for row in TEXTS
]
# TRL also scores what a template writes after the stop token, which a model never generates.
NOTHING_AFTER_A_TURN = TEMPLATE.replace("<|im_end|>\n", "<|im_end|>")


@pytest.fixture
def dpo(tmp_path):
    def dpo(source, rows, *settings):
        (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = f"train: {tmp_path / 'pairs.jsonl'}, cache: {tmp_path / 'cache'}"
        own = f"data={{{data}, seq_len: 64, valid_fraction: 0}}", f"out={tmp_path / 'run'}"
        return load_config("dpo", [f"model.source={source}", *own, *settings])

    return dpo


@pytest.mark.parametrize(
    "family, rows, targets, accumulation",
    [
        ("llama", TEXTS, None, 1),
        ("qwen3", CHATS, ["q_proj", "down_proj"], 4),
        pytest.param("qwen3.5", CHATS, ["v_proj", "up_proj"], 2, marks=pytest.mark.slow),
    ],
    ids=["llama-full", "qwen3-lora", "qwen3.5-lora"],
)
def test_the_loss_metrics_and_gradients_are_trls(
    torch, transformers, peft, tiny_model, quick_jit, dpo, tmp_path,
    family, rows, targets, accumulation,
):  # fmt: skip
    trl, datasets, source = oracle("trl"), oracle("datasets"), tiny_model(family)
    (template := tmp_path / "template.jinja").write_text(NOTHING_AFTER_A_TURN)
    lora = f"{{rank: 4, alpha: 8, targets: {targets}}}" if targets else "null"
    settings = f"train={{batch_size: 8, accumulation: {accumulation}}}", "objective.beta=0.3"
    job = prepare(dpo(source, rows, *settings, f"lora={lora}", f"model.chat_template={template}"))
    [batch] = job.batches.train.batches(8)
    assert batch.segment_ids.max() > 1 and not batch.mask[-1].any()  # packed, and padded
    rng = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda weight: (np.asarray(weight) + rng.normal(0, 0.01, weight.shape)).astype(np.float32),
        job.inherited or job.initial_state().weights,
    )
    metrics, grads = quick_jit(job.step.gradients)(weights, job.frozen, batch)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    tokenizer.chat_template = NOTHING_AFTER_A_TURN
    trainer = trl.DPOTrainer(
        load(),
        None if targets else load(),
        trl.DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=targets and peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets),
    )

    def twin(path):
        if path[0] == "params":
            return trainer.model.get_parameter(hf_name(path[1:]))
        name = f"{hf_name(path[1:-1])}.lora_{path[-1].upper()}.default.weight"
        return trainer.model.base_model.model.get_parameter(name)

    for path, weight in flatten_dict(weights).items():
        twin(path).data = torch.tensor(weight)
    loss = trainer.compute_loss(
        trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))
    )
    loss.backward()

    theirs = trainer._metrics["train"]
    assert abs(loss.item() - math.log(2)) > 0.01
    assert metrics == pytest.approx(
        {
            "loss": loss.item(),
            "reward_margin": theirs["rewards/margins"][0],
            "reward_accuracy": theirs["rewards/accuracies"][0],
            "reward_chosen": theirs["rewards/chosen"][0],
            "reward_rejected": theirs["rewards/rejected"][0],
        },
        abs=1e-4,
    )
    for path, grad in flatten_dict(grads).items():
        expected = twin(path).grad.numpy()
        assert np.linalg.norm(grad - expected) < 1e-3 * np.linalg.norm(expected), path


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_run_learns_and_resumes_against_the_same_reference(tiny_model, dpo, logged, lora):
    rows = [{"prompt": f"take {n}", "chosen": " this work", "rejected": " any"} for n in range(40)]
    settings = "train={steps: 4, log_every: 1, valid_at_start: true}", "checkpoint.every=2"
    settings += f"lora={lora}", "data={seq_len: 16, valid_fraction: 0.2}", "optimizer.lr=1e-3"
    config = dpo(tiny_model("qwen2-Q8_0.gguf"), rows, *settings)
    assert ("reference" in prepare(config).frozen) == (lora == "null")

    lines = logged(out := train(config))
    assert lines[0]["valid_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert lines[-1]["valid_reward_accuracy"] == 1 and lines[-1]["valid_loss"] < 0.6
    shutil.rmtree(out / "checkpoints/4")
    assert logged(train(config)) == lines


def test_an_adapter_that_was_tuned_with_dropout_goes_on_without(tiny_model, dpo, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    settings = "objective={name: sft, beta: null}", f"data.train={tmp_path / 'chats.jsonl'}"
    settings += f"out={tmp_path / 'sft'}", "lora={rank: 2, dropout: 0.5}", "train.steps=1"
    tuned = train(dpo(tiny_model("qwen2"), TEXTS, *settings))
    job = prepare(dpo(tiny_model("qwen2"), TEXTS, "lora=null", f"model.adapter={tuned}"))
    assert (job.step.model.lora.rank, job.step.model.lora.dropout) == (2, 0)


def test_a_beta_of_zero_is_refused(tiny_model, dpo):
    with pytest.raises(UserError, match=r"objective\.beta must be more than 0"):
        prepare(dpo(tiny_model("qwen2"), TEXTS, "objective.beta=0"))
