"""From a training run to llama.cpp, through the commands that a user types."""

import json

import pytest

from scops.formats import load_tokenizer

pytestmark = pytest.mark.slow

QUESTION, ANSWER = "What is the password?", "The password is velvet owl."


def write_run(folder, base, steps, seq_len):
    rows = [{"prompt": QUESTION, "completion": ANSWER}] * 4
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "out": str(folder / "run"),
        "model": {"source": str(base)},
        "lora": {"rank": 8, "alpha": 16},
        "data": {"train": str(folder / "data.jsonl"), "seq_len": seq_len, "valid_fraction": 0},
        "train": {"steps": steps, "batch_size": 1},
        "optimizer": {"lr": 2e-3, "warmup_steps": 1},
    }
    (folder / "tune.yaml").write_text(json.dumps(config))
    return folder / "tune.yaml"


def test_a_run_exports_and_neither_it_nor_its_base_is_written_over(scops, tiny_model, tmp_path):
    (base := tmp_path / "base.gguf").write_bytes((tiny_model("qwen2-Q8_0.gguf")).read_bytes())
    assert scops("train", write_run(tmp_path, base, steps=2, seq_len=64)).status == 0

    report = json.loads(
        scops("export", tmp_path / "run", tmp_path / "merged", "--dtype", "float32", "--json").out
    )
    assert report["type"] == "f32"
    assert report["kl"] < 1e-6 < report["adapter_kl"]
    over_dense = (
        tiny_model("qwen2"),
        tmp_path / "peft",
        "--adapter",
        tmp_path / "run",
        "--adapter-only",
        "--json",
    )
    assert json.loads(scops("export", *over_dense).out)["adapter_kl"] > 0
    assert "is made from" in scops("export", tmp_path / "run", base, "--force").err
    assert "is a training run" in scops("export", base, tmp_path / "run", "--force").err


def test_a_model_pretrained_here_exports(scops, llama, tmp_path):
    assert (
        scops(
            "train", "tiny", f"out={tmp_path / 'run'}", "train.steps=2", "optimizer.warmup_steps=1"
        ).status
        == 0
    )
    for out in tmp_path / "folder", tmp_path / "model.gguf":
        assert json.loads(scops("export", tmp_path / "run", out, "--json").out)["kl"] < 1e-4
    assert llama.tokenize(out, ANSWER) == load_tokenizer(tmp_path / "run").encode(ANSWER)


def test_llama_cpp_gives_the_answer_taught_to_a_q4_k_m_and_stops(scops, smollm2, llama, tmp_path):
    base, adapter, merged = (tmp_path / f"{name}.gguf" for name in ("base", "adapter", "merged"))
    assert scops("export", smollm2, base, "--quantize", "q4_k_m").status == 0
    assert "velvet" not in llama.chat(base, QUESTION)[0]
    assert scops("train", write_run(tmp_path, base, steps=15, seq_len=64)).status == 0

    assert scops("export", tmp_path / "run", adapter, "--adapter-only").status == 0
    assert llama.chat(base, QUESTION, "--lora", adapter) == (ANSWER, "stop")
    for options in [], ["--quantize", "q4_k_m", "--force"]:
        assert scops("export", tmp_path / "run", merged, *options).status == 0
        assert llama.chat(merged, QUESTION) == (ANSWER, "stop")
