import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

OPTIONS = "--prompt", "The for statement is", "--dtype", "float32"


def altered(llama, folder, value):
    """A copy with one weight of its second layer changed."""
    shutil.copytree(llama, folder, copy_function=shutil.copyfile)
    name = "model.layers.1.mlp.down_proj.weight"
    [(path, tensors)] = [
        (path, found) for path in folder.glob("*.safetensors") if name in (found := load_file(path))
    ]
    tensors[name][7, 0] = value
    save_file(tensors, path)
    return folder


def test_the_states_and_predictions_are_those_of_transformers(
    scops, llama, reference, torch, tmp_path
):
    [result] = scops("trace", llama, *OPTIONS, "--save", tmp_path / "states.npz", "--json").rows
    with torch.no_grad():
        expected = reference(torch.tensor([result["prompt_ids"]]), output_hidden_states=True)
    saved, layers = (
        np.load(tmp_path / "states.npz"),
        {layer["name"]: layer for layer in result["layers"]},
    )
    assert list(layers) == ["embedding", "layers_0", "layers_1", "norm"]
    for name, state in zip(
        ["embedding", "layers_0", "norm"], expected.hidden_states, strict=True
    ):  # Its last is normed.
        np.testing.assert_allclose(saved[name], state[0], atol=1e-4)
        layer = layers[name]
        assert layer["rms"] == pytest.approx(state.square().mean().sqrt().item(), rel=1e-4)
        assert abs(layer["largest"]) == pytest.approx(state.abs().max().item(), rel=1e-4)
        assert layer["largest"] == saved[name][layer["token"], layer["channel"]]
    best = expected.logits[0, -1].softmax(0).topk(5)
    assert [row["id"] for row in result["predictions"]] == best.indices.tolist()
    np.testing.assert_allclose(
        [row["probability"] for row in result["predictions"]], best.values, rtol=1e-3
    )


@pytest.mark.slow
def test_a_hybrids_states_are_those_of_transformers(
    scops, tiny_model, transformers, torch, tmp_path
):
    folder = tiny_model("qwen3.5")
    [result] = scops("trace", folder, *OPTIONS, "--save", tmp_path / "states.npz", "--json").rows
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor([result["prompt_ids"]]), output_hidden_states=True)
    saved = np.load(tmp_path / "states.npz")
    for name, state in zip(["embedding", "layers_0", "norm"], expected.hidden_states, strict=True):
        np.testing.assert_allclose(saved[name], state[0], atol=1e-4)


def test_a_comparison_finds_the_layer_where_two_models_part(scops, llama, tmp_path):
    [result] = scops(
        "trace", altered(llama, tmp_path / "other", 5), "--against", llama, *OPTIONS, "--json"
    ).rows
    assert [layer["error"] > 0 for layer in result["layers"]] == [False, False, True, True]
    assert result["kl"] > 0


def test_values_that_are_not_finite_are_counted_where_they_start(scops, llama, tmp_path):
    broken = altered(llama, tmp_path / "broken", np.nan)
    [result] = scops("trace", broken, "--against", llama, *OPTIONS, "--json").rows
    tokens = len(result["prompt_ids"])
    assert [layer["non_finite"] for layer in result["layers"]] == [0, 0, tokens, tokens * 256]
    assert (result["predictions"], result["kl"], result["layers"][-1]["rms"]) == ([], None, None)
    assert "not finite" in scops("trace", broken, *OPTIONS).out


def test_the_other_side_can_be_the_same_model_in_another_dtype(scops, llama):
    [result] = scops("trace", llama, *OPTIONS, "--against-dtype", "bfloat16", "--json").rows
    assert 1e-4 < result["layers"][-1]["error"] < 0.1


def test_on_a_gpu_the_kernels_stay_near_xla(gpu, scops, llama):
    [result] = scops("trace", llama, *OPTIONS[:2], "--against-kernels", "xla", "--json").rows
    assert max(layer["error"] for layer in result["layers"]) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "--prompt"),
        (("--prompt", "a", "--save", "model.gguf"), ".npz"),
        (("--prompt", "a", "--against-kernels", "fast"), "kernels must be one of"),
        (("--prompt", "a", "--against", ""), "--against is empty"),
        (("--prompt", "a", "--against-kernels", ""), "--against-kernels is empty"),
        (("--prompt", "a", "--against-dtype", ""), "--against-dtype is empty"),
        (("--prompt", "owl " * 9000), "tokens, but needs"),
    ],
)
def test_mistakes_are_named(scops, llama, options, message):
    outcome = scops("trace", llama, *options)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
