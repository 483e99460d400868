from pathlib import Path

import jax
import pytest

from model import ModelConfig
from scops.formats import load_model

SHAPE = ModelConfig(512, 128, 2, 2, 2, 64, 256)


@pytest.fixture
def profile(scops, monkeypatch, tmp_path):
    monkeypatch.setattr("scops.inspection.profile.TIMED_SECONDS", 0.05)
    return lambda *args: scops("profile", *args, "--out", tmp_path / "profiles")


def total(rows, field):
    return sum(row[field] for row in rows)


def test_a_training_step_counts_the_models_flops_in_the_right_layers(profile, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(3000))))
    settings = f"data.train={tmp_path / 'text.txt'}", "model.vocab_size=512", "train.batch_size=4"
    [result] = profile(
        "tiny", *settings, "train.accumulation=2", f"out={tmp_path / 'run'}", "--json"
    ).rows
    layers = {row["name"]: row for row in result["layers"]}
    assert {"embedding", "layers_0", "layers_1", "head and loss", "optimizer"} <= layers.keys()
    assert layers["head and loss"]["flops"] == 6 * 4 * 128 * 128 * 512
    assert layers["layers_0"]["flops"] == layers["layers_1"]["flops"]
    assert (
        total([row for row in result["ops"] if row["name"].startswith("mlp")], "flops")
        == 2 * 18 * 512 * 128 * 256
    )
    # Attention may compute hidden scores, and some of them again.
    assert 1 <= total(result["layers"], "flops") / (4 * 128 * SHAPE.flops_per_token(128)) < 1.2
    assert total(result["layers"], "seconds") == pytest.approx(total(result["ops"], "seconds"))
    assert result["memory"]["optimizer"] == pytest.approx(2 * result["memory"]["weights"], rel=1e-3)
    assert {path.name.partition(".")[2] for path in Path(result["trace"]).parent.iterdir()} >= {
        "hlo.gz"
    }
    assert (
        list(Path(result["trace"]).parent.glob("*.trace.json.gz"))
        and not (tmp_path / "run").exists()
    )


def test_a_decode_step_reads_each_weight_once(profile, llama):
    [result] = profile(llama, "--dtype", "float32", "--json").rows
    params = load_model(llama, dtype="float32").params
    mlps = sum(
        leaf.nbytes
        for index in range(2)
        for leaf in jax.tree.leaves(params[f"layers_{index}"]["mlp"])
    )
    assert total(
        [row for row in result["ops"] if row["name"].startswith("mlp")], "bytes"
    ) == pytest.approx(mlps, rel=0.05)
    assert result["memory"]["weights"] == sum(leaf.nbytes for leaf in jax.tree.leaves(params))


@pytest.mark.slow
def test_a_hybrids_delta_rule_has_its_own_rows(profile, tiny_model):
    [result] = profile(tiny_model("qwen3.5"), "--dtype", "float32", "--json").rows
    mixer = load_model(tiny_model("qwen3.5")).params["layers_0"]["linear_attn"]
    weights = sum(mixer[name]["weight"].size for name in mixer if "proj" in name)
    ops = [row for row in result["ops"] if row["name"].startswith("linear_attn: ")]
    assert total(ops, "flops") == pytest.approx(2 * weights, rel=0.25)  # and the state's products


@pytest.mark.slow
def test_the_text_has_both_tables(profile, llama):
    outcome = profile(llama, "--temperature", 1, "--batch-size", 3)
    assert all(
        part in outcome.out for part in ("3 sequences", "\nlayers_1 ", "\nsampling: ", "Kernels ")
    ), outcome


def test_on_a_gpu_the_kernels_add_up_to_the_step(gpu, profile):
    """In work and not in time, which any other process on the card would change."""
    [result] = profile("124m", "model.layers=2", "data.train=builtin:python-docs", "--json").rows
    layers, ops = ({row["name"]: row for row in result[table]} for table in ("layers", "ops"))
    flops = 64 * 1024 * ModelConfig(50304, 768, 2, 12, 12, 64, 2048).flops_per_token(1024)
    assert total(result["layers"], "flops") == pytest.approx(flops, rel=0.1)
    assert layers["layers_0"]["flops"] == pytest.approx(layers["layers_1"]["flops"])
    assert ops["self_attn: attention_forward"]["calls"] == 2
    assert all(row["seconds"] > 0 for row in result["layers"] if row["flops"])


def test_mistakes_are_named(profile, llama):
    mistakes = {
        ("tiny", "--kernels", "xla"): "model.kernels=xla",
        ("missing.yaml",): "neither a config file nor a recipe",
        (llama, "train.steps=1"): "cannot take train.steps=1",
        (llama, "--context", 10**7): "at most",
        (llama, "--batch-size", 999_999_999): "use a smaller batch",
    }
    for args, message in mistakes.items():
        outcome = profile(*args)
        assert (outcome.status, message in outcome.err) == (2, True), outcome
