import json
import shutil
import subprocess

import gguf
import jax
import numpy as np
import pytest


def contents(path):
    reader = gguf.GGUFReader(path)
    metadata = {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    return metadata, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


@pytest.fixture(scope="session")
def gguf_contents():
    """A file's metadata and tensors, as the gguf package reads them."""
    return contents


@pytest.fixture(scope="session")
def mean_nll():
    def score(logits, ids):
        logits = logits[:-1].astype(np.float64)
        targets = logits[np.arange(len(logits)), ids[1:]]
        return np.mean(np.logaddexp.reduce(logits, axis=1) - targets)

    return score


@pytest.fixture
def llama_logits(llama_cpp, tmp_path):
    """llama.cpp's float32 logits after a text."""

    def compute(path, text):
        exact = ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1", "-c", "256"]
        save = ["--save-logits", "--logits-output-dir", tmp_path]
        command = [llama_cpp / "llama-debug", "-m", path, "-p", text, *save, *exact]
        subprocess.run(command, check=True, capture_output=True)
        return np.fromfile(tmp_path / f"llamacpp-{path.stem}.bin", np.float32)

    return compute


@pytest.fixture(scope="session")
def logits():
    """A loaded model's float32 logits for one row of ids."""
    forward = jax.jit(lambda model, variables, ids: model.apply(variables, ids), static_argnums=0)
    return lambda loaded, ids: np.asarray(
        forward(loaded.transformer(), loaded.variables, np.array([ids]))[0]
    )


@pytest.fixture(scope="session")
def write_gguf():
    """Writes with the gguf package. A tensor is a float array, or bytes and their type."""

    def write(path, metadata, tensors=()):
        metadata = {key: value for key, value in metadata.items() if value is not None}
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"))
        for key, value in metadata.items():
            unsigned = gguf.GGUFValueType.UINT32 if type(value) is int else None
            writer.add_key_value(key, value, unsigned or gguf.GGUFValueType.get_type(value))
        for name, tensor in dict(tensors).items():
            if tensor is not None:
                data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
                writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write


@pytest.fixture(scope="session")
def llama_gguf(tiny_model):
    return contents(tiny_model("llama-Q8_0.gguf"))


@pytest.fixture
def edited_gguf(llama_gguf, write_gguf, tmp_path):
    """A copy of the tiny Llama GGUF with changes, in which None removes."""
    return lambda metadata=(), tensors=(): write_gguf(
        tmp_path / "edited.gguf", llama_gguf[0] | dict(metadata), llama_gguf[1] | dict(tensors)
    )


@pytest.fixture
def edited_folder(tiny_model, tmp_path):
    """A copy of a tiny model's folder, with changes to its config.json."""

    def edit(name="llama", **changes):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        for path in tiny_model(name).iterdir():
            shutil.copyfile(path, folder / path.name)
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | changes)
        )
        return folder

    return edit


@pytest.fixture
def shards(tiny_model, llama_cpp, tmp_path):
    command = [
        llama_cpp / "llama-gguf-split",
        "--split-max-tensors",
        "8",
        tiny_model("llama-Q8_0.gguf"),
    ]
    subprocess.run([*command, tmp_path / "tiny"], check=True, capture_output=True)
    return sorted(tmp_path.glob("tiny-*.gguf"))
