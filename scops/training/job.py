"""From a config to the model, the data and the step that it stands for."""

import logging
import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from model import Transformer
from scops.config import Config
from scops.data import Batch, Dataset, open_dataset
from scops.formats import resolve_dtype
from scops.store.record import Base, RunRecord
from scops.text import Tokenizer
from scops.training.chat_tokens import warn_of_untrained_chat_tokens
from scops.training.objective import SFT, Loss, Variables, own_objective
from scops.training.optimizer import Optimizer, choose_optimizer
from scops.training.placement import by_rows, make_mesh, own_rows, placed
from scops.training.source import choose_tokenizer, load_source, model_shape, split_source
from scops.training.step import Step, TrainState

logger = logging.getLogger(__name__)

DEFAULT_STEPS = 1000


@dataclass(frozen=True)
class Job:
    config: Config
    record: RunRecord
    tokenizer: Tokenizer
    train: Dataset
    valid: Dataset | None
    steps: int
    step: Step
    frozen: Variables
    inherited: Variables  # the source's weights that will train; empty when they start at random

    @property
    def mesh(self) -> Mesh | None:
        return self.step.mesh

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def validates(self) -> bool:
        return self.valid is not None and self.config.train.valid_batches > 0

    @cached_property
    def state_shapes(self) -> TrainState:
        return placed(jax.eval_shape(self._create, self.inherited, jnp.uint32(0)), self.mesh)

    @cached_property
    def batch_shapes(self) -> Batch:
        shape, sharding = (
            (self.config.train.batch_size, self.config.data.seq_len),
            by_rows(self.mesh),
        )
        return jax.tree.map(
            lambda rows: jax.ShapeDtypeStruct(shape, rows.dtype, sharding=sharding), self.batch(1)
        )

    def initial_state(self) -> TrainState:
        """Made on the devices, each shard where it will stay. This uses up `inherited`."""
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)
        seed, weights = jnp.uint32(self.config.seed), self.inherited
        # Hundreds of draws in one program take a GPU minutes to compile. Where they must be, to be made in shards,
        # it helps to keep XLA from joining them into huge kernels.
        if not weights and self.mesh is None:
            weights = _op_by_op(self._draw, seed)
        unjoined = {"xla_disable_hlo_passes": "multi_output_fusion"}
        create = jax.jit(
            self._create, donate_argnums=0, out_shardings=shardings, compiler_options=unjoined
        )
        return create(weights, seed)

    def batch(self, step: int) -> Batch:
        """This process's rows of a step. Steps count from 1."""
        size = self.config.train.batch_size
        return self.train.batch(step - 1, size, own_rows(size, self.mesh))

    def _create(self, weights: Variables, seed: jax.Array) -> TrainState:
        return self.step.initial_state(
            jax.tree.map(lambda w: w.astype(jnp.float32), weights or self._draw(seed))
        )

    @cached_property
    def _draw(self) -> jax.stages.Wrapped:
        """The random weights for a seed. It is jitted so that their shapes and their values come from one trace."""
        model, collection = self.step.model, "lora" if self.config.lora else "params"
        return jax.jit(
            lambda seed: {collection: model.initial_variables(jax.random.key(seed))[collection]}
        )


def _op_by_op(function: jax.stages.Wrapped, argument: jax.Array) -> Variables:
    """Run only the ops that the result needs, one at a time, so that each is compiled once for each shape."""
    traced = function.trace(argument)
    needed, _ = dce_jaxpr(
        traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals), instantiate=True
    )
    return jax.tree.unflatten(
        traced.out_tree, jax.core.eval_jaxpr(needed, traced.jaxpr.consts, argument)
    )


def prepare(
    config: Config,
    own_tokenizer: Tokenizer | None = None,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
) -> Job:
    """`own_tokenizer` is the one that a resumed run saved, which spares training it again."""
    dtype, mesh = resolve_dtype(config.train.dtype), make_mesh(config)
    source = load_source(config, dtype, mesh)
    tokenizer = choose_tokenizer(config, source, own_tokenizer)
    shape = model_shape(config, source, tokenizer)
    train, valid = open_dataset(config.data, tokenizer, seed=config.seed)
    if train.chat:
        tokenizer = tokenizer.for_chat()
    if train.chat and source and config.lora:
        warn_of_untrained_chat_tokens(source, tokenizer, train, mesh)

    steps = config.train.steps or DEFAULT_STEPS
    if config.train.epochs:
        steps = math.ceil(config.train.epochs * train.rows / config.train.batch_size)
    if config.optimizer.warmup_steps > steps:
        logger.warning(
            "The run ends after %d steps, before optimizer.warmup_steps brings it to optimizer.lr.",
            steps,
        )
    model = Transformer(shape, dtype, config.model.kernels, config.lora)
    update, schedule = choose_optimizer(config.optimizer, steps, optimizer)
    objective = own_objective(loss) if loss else SFT
    clip_norm = config.optimizer.clip_norm
    step = Step(model, update, schedule, clip_norm, config.train.accumulation, objective, mesh)

    base = source and Base.of(
        source.source, source.fingerprint, config.model.quantize, Path(config.out)
    )
    order = config.seed, config.train.batch_size, config.data.seq_len
    method = config.optimizer.name, objective.name
    record = RunRecord(shape, config.lora, base, train.fingerprint, *order, *method)
    job = Job(
        config, record, tokenizer, train, valid, steps, step, *split_source(config, source, mesh)
    )
    return (
        replace(job, record=replace(record, optimizer=_own_optimizer_name(job)))
        if optimizer
        else job
    )


def _own_optimizer_name(job: Job) -> str:
    """It has none, so it is known by the state that it keeps, which a checkpoint must match."""
    state = jax.tree.leaves_with_path(job.state_shapes.moments)
    layout = [(jax.tree_util.keystr(path), leaf.shape, leaf.dtype.name) for path, leaf in state]
    return f"your own ({zlib.crc32(repr(layout).encode()):08x})"
