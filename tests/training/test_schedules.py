"""Extending a warmup-stable-decay run, and the learning rate that is logged."""

import optax
import pytest

import scops
from scops.training import train

WSD = "optimizer={schedule: wsd, decay_steps: 3}", "checkpoint={every: 2, keep: 1}"


@pytest.mark.slow
def test_an_extended_run_is_what_a_longer_one_would_have_been(small, logged, tmp_path):
    whole = logged(train(small(tmp_path / "whole", *WSD, "train.steps=15")))
    short = logged(run := train(small(tmp_path / "run", *WSD, "train.steps=10")))
    assert short[:7] == whole[:7] and short[7]["lr"] < whole[7]["lr"]
    decayed = scops.load(run).score("the owl sees a mouse").nll

    assert logged(train(small(run, *WSD, "train.steps=15"))) == whole
    assert scops.load(run / "decayed-10").score("the owl sees a mouse").nll == decayed


def falling(count):
    return 0.5 / (1 + count)


@pytest.mark.parametrize(
    "optimizer, rates",
    [
        (optax.sgd(falling), [None, None]),
        (lambda schedule: optax.sgd(lambda count: 2 * schedule(count)), [None, None]),
        (optax.inject_hyperparams(optax.sgd)(falling), [0.5, 0.25]),
    ],
    ids=["own schedule", "wrapped schedule", "injected"],
)
def test_the_logged_rate_is_the_true_one_or_absent(small, logged, tmp_path, optimizer, rates):
    def gain(model, variables, batch):
        return variables["params"]["norm"]["weight"][0] * batch.mask.sum()

    config = small(tmp_path, "train={steps: 2, valid_batches: 0}")
    lines = logged(run := train(config, optimizer=optimizer, loss=gain))
    assert [line.get("lr") for line in lines] == rates
    if rates[0]:
        assert lines[0]["loss"] - lines[1]["loss"] == rates[0]
    assert scops.plot([run], tmp_path / "curves.svg").exists()
