"""A training run's settings, and reading them from YAML."""

from scops.config.reading import dump_config, load_config, recipe_names
from scops.config.schema import (
    CheckpointConfig,
    Config,
    DataConfig,
    MeshConfig,
    ModelSection,
    OptimizerConfig,
    TrainConfig,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "MeshConfig",
    "ModelSection",
    "OptimizerConfig",
    "TrainConfig",
    "dump_config",
    "load_config",
    "recipe_names",
]
