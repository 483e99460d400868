"""Qwen3."""

from model.families.family import Family

QWEN3 = Family("qwen3", qk_norm=True)
