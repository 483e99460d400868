"""A GPU's way of loading, taken on any device."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops.quantized import is_packed
from scops.errors import UserError
from scops.formats import load_model, placement, stored


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(placement, "_is_on_cpu", lambda: False)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, jnp.bfloat16, np.float32, np.float64])
def test_a_matrix_arrives_and_one_changed_value_is_noticed(as_on_a_gpu, monkeypatch, dtype):
    values = np.random.default_rng(0).integers(256, size=(2, 7, 600)).astype(dtype).swapaxes(1, 2)
    assert np.array_equal(placement.sent(values), values)

    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda values: put(values).at[1, 500, 3].add(1))
    with pytest.raises(UserError, match="damaged on its way to the device"):
        placement.sent(values)


@pytest.mark.parametrize("name", ["qwen3", "llama-Q4_K_M.gguf"])
def test_a_model_goes_one_checked_tensor_at_a_time(tiny_model, monkeypatch, name):
    plain = load_model(tiny_model(name))
    busy, checked, sums = threading.Lock(), [], placement._column_sums

    def alone(*arguments):
        assert busy.acquire(blocking=False)
        time.sleep(0.005)
        busy.release()
        return placement.place(*arguments)

    monkeypatch.setattr(placement, "_is_on_cpu", lambda: False)
    monkeypatch.setattr(placement, "_column_sums", lambda x: checked.append(x) or sums(x))
    monkeypatch.setattr(stored, "place", alone)
    loaded = load_model(tiny_model(name))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.params, plain.params))
    weights = jax.tree.leaves(loaded.params, lambda node: not isinstance(node, dict))
    assert len(checked) == sum(len(weight.shape) > 1 for weight in weights)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-moe"])
def test_a_matrix_is_checked_before_and_after_it_is_quantized(tiny_model, monkeypatch, name):
    plain = load_model(tiny_model(name), quantize="q8_0")
    checked, sums = [], placement._column_sums
    monkeypatch.setattr(placement, "_is_on_cpu", lambda: False)
    monkeypatch.setattr(placement, "_column_sums", lambda x: checked.append(x.dtype) or sums(x))
    loaded = load_model(tiny_model(name), quantize="q8_0")
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.params, plain.params))
    weights = jax.tree.leaves(loaded.params, lambda node: not isinstance(node, dict))
    packed, matrices = sum(map(is_packed, weights)), sum(len(one.shape) > 1 for one in weights)
    assert checked.count(np.uint8) == packed > 0
    assert len(checked) == packed + matrices
