"""A weight that a researcher adds to the model alone goes through every command."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import scops
from model.config import AttentionConfig
from model.mixers import MODULES

EXAMPLE = Path(__file__).parents[1] / "examples" / "gated_attention.py"
TEXT = "The owl sees a mouse and flies over the dark woods. "
RUN = """
model: {vocab_size: 280, width: 32, layers: 1, heads: 2, ffn_width: 32}
data: {train: text.txt, seq_len: 16, valid_fraction: 0, cache: cache}
train: {batch_size: 2, dtype: float32}
optimizer: {lr: 1e-2, warmup_steps: 1, weight_decay: 0, final_lr_fraction: 1}
"""


def gate(model):
    return np.asarray(model.variables["params"]["layers_0"]["self_attn"]["head_gate"]["weight"])


@pytest.mark.slow
def test_the_gate_trains_resumes_loads_and_is_exported_or_refused(tmp_path, monkeypatch):
    def train(out, steps):
        run = scops.train(scops.load_config("run.yaml", [f"out={out}", f"train.steps={steps}"]))
        return scops.load(run, dtype="float32")

    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT * 20)
    Path("run.yaml").write_text(RUN)
    with monkeypatch.context() as patch:
        patch.setitem(MODULES, AttentionConfig, runpy.run_path(EXAMPLE)["GatedAttention"])
        early = gate(train("run", 2))
        resumed = train("run", 4)
        assert np.abs(gate(resumed) - early).max() > 1e-3
        np.testing.assert_allclose(gate(resumed), gate(train("unbroken", 4)), atol=1e-6)

        assert scops.export_model("run", "folder", dtype="float32").kl < 1e-9
        stored = load_file("folder/model.safetensors")["model.layers.0.self_attn.head_gate.weight"]
        assert np.array_equal(stored, gate(resumed))
        assert np.array_equal(gate(scops.load("folder", dtype="float32")), stored)
        with pytest.raises(scops.UserError, match="head_gate"):
            scops.export_model("run", "gated.gguf")
        assert not Path("gated.gguf").exists()

    jax.clear_caches()  # To JAX, a model with the gate equals one without.
    for source in "run", "folder":
        with pytest.raises(scops.UserError, match="head_gate"):
            scops.load(source)
