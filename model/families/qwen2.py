"""Qwen2 and Qwen2.5."""

from model.families.family import Family

QWEN2 = Family("qwen2", qkv_bias=True)
