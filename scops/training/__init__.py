"""Pretraining, fine-tuning, LoRA and QLoRA: one step and one loop, told apart by the config."""

from scops.training.loop import train
from scops.training.preview import dry_run

__all__ = ["dry_run", "train"]
