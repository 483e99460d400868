"""GRPO from its rewards to its gradients, beside TRL's trainer on the same completions."""

import asyncio
import json
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import scops
from scops.config import load_config
from scops.errors import UserError
from scops.formats.hf.layout import hf_name
from scops.generation import Prompt
from scops.generation.rollouts import Question, Rollout
from scops.training import dry_run
from scops.training.job import prepare
from scops.training.objectives.advantages import advantages, packed
from tests.conftest import oracle

REWARDS = """
def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def fragile(completions, trainer_state, **_):
    return [1 / (2 - trainer_state.global_step) for _ in completions]

def unsure(completion_ids, **_):
    return [None if ids[0] % 2 else float("nan") for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    rows = ({"question": f"{n} + {n}?", "answer": 2 * n} for n in range(40))
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


@pytest.fixture
def grpo(folder, tiny_model, tmp_path):
    settings = [
        f"out={tmp_path / 'run'}",
        f"model.source={tiny_model('qwen2-Q8_0.gguf')}",
        f"data={{train: {folder / 'sums.jsonl'}, valid_fraction: 0.2, cache: {folder}}}",
        f"objective={{rewards: ['{folder}/rewards.py:even'], group_size: 4, max_tokens: 6}}",
        "objective.temperature=0.8",
        "lora={rank: 4, alpha: 8, targets: [v_proj, down_proj, lm_head]}",
        "train={steps: 4, batch_size: 16, log_every: 1, dtype: float32}",
        "optimizer={lr: 3e-2, warmup_steps: 0}",
        "checkpoint.every=2",
    ]
    return lambda *overrides: load_config("grpo", [*settings, *overrides])


@pytest.mark.parametrize(
    "loss_type, scale, beta, accumulation",
    [
        ("dapo", "group", 0.1, 4),
        pytest.param("grpo", "batch", 0, 1, marks=pytest.mark.slow),
        pytest.param("dr_grpo", "none", 0.1, 2, marks=pytest.mark.slow),
    ],
)
def test_the_advantages_loss_and_gradients_are_trls(
    torch, transformers, peft, tiny_model, grpo, tmp_path, loss_type, scale, beta, accumulation
):
    trl, datasets, source = oracle("trl"), oracle("datasets"), tiny_model("qwen2")
    targets, rewards = ["v_proj", "down_proj"], np.array([[0, 1, 1, 0.5], [3, 3, 3, -1]])
    config = grpo(
        f"model.source={source}",
        f"lora.targets={targets}",
        f"objective={{loss_type: {loss_type}, scale_rewards: {scale}, beta: {beta}}}",
        f"train={{batch_size: 8, accumulation: {accumulation}}}",
    )
    job, rng = prepare(config), np.random.default_rng(0)
    weights = jax.tree.map(
        lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(np.float32), job.state_shapes.weights
    )
    same = {"temperature": 0.8, "epsilon": 0.2, "epsilon_high": 0.28, "beta": beta}
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        lambda completions, **_: rewards.ravel().tolist(),
        trl.GRPOConfig(
            tmp_path, per_device_train_batch_size=8, num_generations=4, max_completion_length=6,
            loss_type=loss_type, scale_rewards=scale, use_bias_correction_kl=True, **same,
            use_cpu=True, bf16=False, gradient_checkpointing=False, num_iterations=2,
        ),
        datasets.Dataset.from_list([{"prompt": "the"}] * 8),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(source),
        peft_config=peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets),
    )  # fmt: skip

    def twin(path):
        name = f"{hf_name(path[1:-1])}.lora_{path[-1].upper()}.default.weight"
        return trainer.model.base_model.model.get_parameter(name)

    for path, weight in flatten_dict(weights).items():
        twin(path).data = torch.tensor(weight)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    asked = [{"prompt": prompt} for prompt in ("the work", "any other copy of") for _ in range(4)]
    inputs = trainer._generate_and_score_completions(asked)
    # As if the sampler had been some steps behind, and the completions had ended here and there.
    inputs["old_per_token_logps"] += torch.tensor(rng.normal(0, 0.3, (8, 6)), dtype=torch.float32)
    inputs["completion_mask"] = torch.tensor(np.arange(6) < rng.integers(1, 7, (8, 1))).int()
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()

    def own(name, row, mask="completion_mask"):
        return inputs[name][row][inputs[mask][row].bool()].tolist()

    rollouts = [
        Rollout(
            Question(None, Prompt(own("prompt_ids", row, "prompt_mask"), is_chat=False)),
            *(own("completion_ids", row), own("old_per_token_logps", row), "", False, []),
        )
        for row in range(8)
    ]
    batch = packed(rollouts, rewards, config.objective, 32, accumulation)
    metrics, grads = jax.jit(job.step.gradients)(weights, job.frozen, batch)

    np.testing.assert_allclose(advantages(rewards, scale).ravel(), inputs["advantages"], rtol=1e-5)
    assert batch.segment_ids.max() > 0 and 0 < metrics["clip_ratio"] < 1
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for path, grad in flatten_dict(grads).items():
        expected = twin(path).grad.numpy()
        assert np.linalg.norm(grad - expected) < 1e-3 * np.linalg.norm(expected), path


def test_equal_and_missing_rewards_give_no_advantage():
    rewards = np.array([[1, 1, 1], [np.nan, 0, 2], [np.nan] * 3, [np.nan, np.nan, 5]])
    expected = [[0, 0, 0], [0, -(0.5**0.5), 0.5**0.5], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(advantages(rewards, "group"), expected, atol=1e-4)


@pytest.mark.slow
def test_a_run_learns_and_resumes_with_the_same_rollouts(grpo, logged, folder, tmp_path, capsys):
    config = grpo("train.steps=12", "checkpoint.every=6")
    dry_run(config)
    assert "Training data: 32 prompts" in capsys.readouterr().out
    start, *lines = logged(run := scops.train(config))
    assert all(
        line["logprob_gap"] < 1e-4 and line["reward"] == line["reward/even"] for line in lines
    )
    assert lines[-1]["valid_reward"] > start["valid_reward"] + 0.2
    samples = (run / "samples.jsonl").read_text()
    assert {"prompt", "completion", "reward"} <= json.loads(samples.splitlines()[-1]).keys()

    shutil.rmtree(run / "checkpoints/12")
    assert logged(scops.train(config)) == [start, *lines]
    assert (run / "samples.jsonl").read_text() == samples
    assert scops.plot([run], tmp_path / "curves.svg").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, settings",
    [("qwen3.5", ["lora.targets=all", "objective.beta=0.1"]), ("llama", ["lora=null"])],
)
def test_the_sampler_and_the_trainer_agree(grpo, tiny_model, logged, family, settings):
    config = grpo(f"model.source={tiny_model(family)}", "objective.iterations=2", *settings)
    gaps = [line["logprob_gap"] for line in logged(scops.train(config))[1:]]
    assert max(gaps[0::2]) < 1e-4 < min(gaps[1::2])  # A second iteration trains on old samples.


def test_a_reward_that_raises_saves_and_shows_where(grpo, folder):
    config = grpo(f"objective.rewards=['{folder}/rewards.py:fragile']", "checkpoint.every=100")
    with pytest.raises(UserError) as caught:
        scops.train(config)
    message = str(caught.value)
    assert 'rewards.py", line 6, in fragile' in message and "ZeroDivisionError" in message
    assert "this completion of" in message and "sums.jsonl:" in message
    assert scops.load(f"{config.out}/checkpoints/2")


def test_an_async_reward_keeps_its_event_loop(folder, tiny_model):
    limit = asyncio.Semaphore(2)

    async def judge(completion):
        async with limit:
            return await asyncio.sleep(0, 1)

    async def judged(completions):
        return await asyncio.gather(*map(judge, completions))

    model = scops.load(tiny_model("qwen2"))
    for _ in range(2):
        assert model.grade(folder / "sums.jsonl", [judged], max_tokens=1).metrics["reward"] == 1


@pytest.mark.slow
def test_loading_a_run_runs_none_of_its_rewards(grpo, logged, folder, tmp_path):
    marker, code = tmp_path / "ran", tmp_path / "marking.py"
    code.write_text(f"open({str(marker)!r}, 'w').close()\n{REWARDS}")
    run = scops.train(grpo(f"objective.rewards=['{code}:unsure', '{code}:even']"))
    assert logged(run)[-1]["missing_rewards"] == 16
    marker.unlink()
    grades = scops.load(run).grade(folder / "sums.jsonl", ["numeric_answer"], max_tokens=3)
    scops.export_model(run, tmp_path / "adapter", adapter_only=True)
    assert grades.prompts == 40 and not marker.exists()


@pytest.mark.parametrize(
    "setting, message",
    [
        ("train={batch_size: 6, accumulation: 1}", "a multiple of objective.group_size"),
        ("objective.rewards=[]", "No reward is named"),
        ("objective.rewards=[exact]", "There is no reward 'exact'"),
        ("objective.rewards=[missing.py:f]", "there is no such file"),
        ("data.seq_len=8", "Every prompt of data.train is too long"),
        ("objective.iterations=3", "a multiple of objective.iterations"),
    ],
)
def test_a_bad_setting_is_named(grpo, setting, message):
    with pytest.raises(UserError, match=message):
        prepare(grpo(setting))
