"""The sharded step, as far as one device can show it. test_scaling.py has the runs on several."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import path_aware_map
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from model import LoraConfig, ModelConfig, Transformer
from model.sharding import AXES, mesh_of, specs
from pallas_ops import QuantizedWeight
from pallas_ops.dispatch import repeatable
from scops.config import OptimizerConfig
from scops.data import Batch
from scops.errors import UserError
from scops.formats.quantize import quantize_matrix
from scops.training import job as jobs
from scops.training import train
from scops.training.cluster import launch_options
from scops.training.memory import compile_step
from scops.training.optimizer import choose_optimizer
from scops.training.placement import by_rows, mesh_shape, placed
from scops.training.step import Step

SHAPE = ModelConfig(1024, 256, 2, 4, 2, 64, 512, tied_embeddings=False)
LENGTH = 384  # No weight has an axis of this size.
EIGHT = AbstractMesh((2, 4), AXES, (AxisType.Auto, AxisType.Auto))
KINDS = pytest.mark.parametrize("kind", ["full", "qlora"])


def one_device_mesh(_config=None):
    return mesh_of(jax.devices(), 1, 1)


def pallas_step(kind, remat="full"):
    model = Transformer(
        SHAPE, jnp.bfloat16, "pallas", None if kind == "full" else LoraConfig(rank=8), remat
    )
    return Step(model, *choose_optimizer(OptimizerConfig(), 10, None), clip_norm=1.0)


def split(variables, pack):
    """Into what trains and what is frozen."""
    if "lora" not in variables:
        return variables, {}
    params = path_aware_map(
        lambda _, weight: pack(weight) if weight.ndim == 2 else weight, variables["params"]
    )
    return {"lora": variables["lora"]}, {"params": params}


@KINDS
@pytest.mark.parametrize("remat", ["none", "full"])
def test_on_a_gpu_the_sharded_path_gives_the_plain_gradients(gpu, kind, remat):
    plain, rng = pallas_step(kind, remat), np.random.default_rng(0)
    shapes = jax.eval_shape(plain.model.initial_variables, jax.random.key(0))
    variables = jax.tree.map(
        lambda leaf: rng.normal(leaf.ndim == 1, 0.03, leaf.shape).astype(np.float32), shapes
    )
    weights, frozen = split(
        variables, lambda w: QuantizedWeight.from_ggml(quantize_matrix(w, "Q4_K"), "Q4_K", w.shape)
    )
    ids = rng.integers(0, SHAPE.vocab_size, (2, LENGTH + 1), np.int32)
    batch = Batch(ids[:, :-1], ids[:, 1:], rng.random((2, LENGTH)) < 0.7)

    results = []
    for step in plain, dataclasses.replace(plain, mesh=one_device_mesh()):
        with repeatable(True):
            lowered = jax.jit(step.gradients).lower(weights, frozen, batch)
        text = lowered.as_text()
        assert "mosaic_gpu" in text and ("all_gather" in text) == (step is not plain)
        results.append(jax.device_get(lowered.compile()(weights, frozen, batch)))
    (means, grads), (sharded_means, sharded_grads) = results
    assert sharded_means == pytest.approx(means, rel=1e-3)
    for (path, want), got in zip(
        jax.tree.leaves_with_path(grads), jax.tree.leaves(sharded_grads), strict=True
    ):
        # XLA may fuse the two differently, and so round to bfloat16 at other places.
        assert np.linalg.norm(got - want) < 2e-2 * np.linalg.norm(want), jax.tree_util.keystr(path)


def test_on_a_gpu_a_whole_run_takes_the_sharded_path(gpu, small, logged, monkeypatch, tmp_path):
    model = "model={vocab_size: 512, width: 256, heads: 4, ffn_width: 512, kernels: pallas}"
    words = np.random.default_rng(0).choice(list("abcdefgh  "), 100_000)
    (tmp_path / "text.txt").write_text("".join(words))
    settings = model, f"data.train={tmp_path / 'text.txt'}", "data.seq_len=128", "optimizer.lr=1e-3"
    settings += ("train.dtype=bfloat16",)
    plain = logged(train(small(tmp_path / "plain", *settings)))
    monkeypatch.setattr(jobs, "make_mesh", one_device_mesh)
    sharded = logged(train(small(tmp_path / "sharded", *settings)))
    assert len(plain) == 12 and sharded == [pytest.approx(line, rel=2e-2) for line in plain]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "lora", "qlora"])
def test_the_sharded_step_lowers_for_cuda_and_moves_no_activations(kind):
    def pack(weight):
        if kind == "lora":
            return weight
        data = jax.ShapeDtypeStruct((weight.size // 256 * 144,), jnp.uint8)
        return jax.eval_shape(
            lambda data: QuantizedWeight.from_ggml(data, "Q4_K", weight.shape), data
        )

    mesh = EIGHT
    step = dataclasses.replace(pallas_step(kind), mesh=mesh)
    weights, frozen = split(jax.eval_shape(step.model.initial_variables, jax.random.key(0)), pack)
    state = placed(jax.eval_shape(step.initial_state, weights), mesh)
    batch = Batch(
        *(
            jax.ShapeDtypeStruct((8, LENGTH), dtype, sharding=by_rows(mesh))
            for dtype in ("i4", "i4", bool)
        )
    )
    text = (
        jax.jit(step.__call__)
        .trace(state, placed(frozen, mesh), batch)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )

    gathers = re.findall(r"stablehlo\.all_gather.*-> tensor<([\dx]+)x(\w+)>", text)
    matrices = {
        "x".join(map(str, leaf.shape))
        for leaf in jax.tree.leaves((weights, frozen))
        if leaf.ndim > 1
    }
    assert "mosaic_gpu" in text and gathers and {shape for shape, _ in gathers} <= matrices
    assert "f32" not in {dtype for _, dtype in gathers}  # They travel in 16 bits, or packed.
    assert ("reduce_scatter" in text) == (kind == "full")
    assert "all_to_all" not in text and "collective_permute" not in text


def test_one_device_gets_a_program_with_no_sharding_in_it(small):
    job = jobs.prepare(small("unused", "mesh.data=1"))
    assert job.mesh is None and "shard_map" not in str(
        jax.make_jaxpr(job.step)(job.state_shapes, {}, job.batch_shapes)
    )


@pytest.mark.slow
def test_a_mesh_of_one_device_updates_in_place_as_the_plain_step_does(small, monkeypatch):
    def first_step():
        job = jobs.prepare(small("unused", "mesh.data=1", "train.dtype=float32"))
        run, state = compile_step(job).run, job.initial_state()
        metrics = run(state, job.frozen, job.batch(1))[1]
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.weights))
        return float(metrics.loss), float(metrics.grad_norm)

    plain = first_step()
    monkeypatch.setattr(jobs, "make_mesh", one_device_mesh)
    assert first_step() == pytest.approx(plain, rel=1e-5)


def test_a_stack_of_experts_is_split_by_expert_and_so_is_its_adapter():
    stacks = dict.fromkeys(["params", "lora"], np.zeros((8, 4, 4)))
    assert specs(stacks, EIGHT) == dict.fromkeys(stacks, PartitionSpec("fsdp"))


def test_a_matrix_is_split_along_its_first_even_axis():
    shapes = {"rows": (8, 6), "columns": (6, 8), "neither": (6, 6), "vector": (8,)}
    tree = {name: np.zeros(shape) for name, shape in shapes.items()}
    found, whole = specs({"params": tree, "lora": tree}, EIGHT), PartitionSpec()
    assert found["lora"] == dict.fromkeys(tree, whole)
    assert found["params"] == found["lora"] | {
        "rows": PartitionSpec("fsdp"),
        "columns": PartitionSpec(None, "fsdp"),
    }


@pytest.mark.parametrize(
    ("settings", "may_idle", "expected"),
    [
        ("", False, (8, 1)),
        ("mesh.fsdp=2", False, (4, 2)),
        ("mesh.fsdp=-1", False, (1, 8)),
        ("mesh.data=2 mesh.fsdp=-1", False, (2, 4)),
        ("mesh.data=1", True, (1, 1)),
        ("train.batch_size=12", True, (6, 1)),
        ("train.accumulation=4", True, (4, 1)),
        ("train.batch_size=12", False, r"batch_size \(12\) must be a multiple .* 8 devices"),
        ("mesh.fsdp=3", True, "must be a multiple .* 3 devices"),
        ("mesh.data=2", False, "must use all of their 8"),
        ("mesh.data=4 mesh.fsdp=4", True, "need 16 devices, but there are 8"),
    ],
)
def test_the_shape_of_a_mesh_of_eight_devices(small, settings, may_idle, expected):
    config = small("unused", "train.batch_size=16", *settings.split())
    if isinstance(expected, tuple):
        assert mesh_shape(config, 8, may_idle=may_idle) == expected
    else:
        with pytest.raises(UserError, match=expected):
            mesh_shape(config, 8, may_idle=may_idle)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1", []),
        ("CUDA_VISIBLE_DEVICES=6,7 SLURM_GPUS_PER_TASK=2", []),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_PER_TASK=h100:4", []),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_ON_NODE=16", []),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3", [3]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 SLURM_GPUS_ON_NODE=8", [6, 7]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 SLURM_GPUS_PER_TASK=2", [6, 7]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 SLURM_STEP_TASKS_PER_NODE=6,2", [3]),
        ("CUDA_VISIBLE_DEVICES=0,1 JAX_LOCAL_DEVICE_IDS=1", None),
        ("SLURM_STEP_TASKS_PER_NODE=1(x8) JAX_LOCAL_DEVICE_IDS=1", None),
    ],
)
def test_the_last_of_a_nodes_four_slurm_tasks_takes_its_own_gpus(variables, expected):
    step = {"SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
    step |= {"SLURM_LOCALID": "3"} | dict(pair.split("=") for pair in variables.split())
    assert launch_options(step).get("local_device_ids") == expected


def test_a_launch_is_read_from_the_environment():
    named = {"SCOPS_COORDINATOR": "127.0.0.1:7000", "SCOPS_PROCESSES": "2", "SCOPS_PROCESS_ID": "1"}
    step = {"SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "16", "SLURM_STEP_NUM_NODES": "2"}
    assert (
        launch_options({}) == launch_options({"SLURM_NTASKS": "16"}) == {}
    )  # The second is a script without srun.
    assert launch_options(step | {"SLURM_NTASKS": "1"}) == {}
    assert launch_options(step) == {"cluster_detection_method": "slurm"}
    for takes_all in {"SLURM_NTASKS": "2"}, {"CUDA_VISIBLE_DEVICES": "3"}:
        assert launch_options(step | takes_all)["local_device_ids"] == []
    assert launch_options(step | named) == {
        **dict.fromkeys(["coordinator_address", "coordinator_bind_address"], "127.0.0.1:7000"),
        **{"num_processes": 2, "process_id": 1, "cluster_detection_method": "deactivate"},
    }
    for wrong in (
        {"SCOPS_PROCESS_ID": "2"},
        {"SCOPS_COORDINATOR": "127.0.0.1"},
        {"SCOPS_PROCESSES": ""},
    ):
        with pytest.raises(UserError, match="HOST:PORT"):
            launch_options(named | wrong)
