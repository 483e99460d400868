"""Generating from a model, and scoring text with it."""

from scops.generation.engine import Engine
from scops.generation.sampling import Sampling

__all__ = ["Engine", "Sampling"]
