"""One Flax transformer for Llama, Mistral, SmolLM2, Qwen2 and Qwen3."""

from model.cache import KVCache
from model.config import LoraConfig, ModelConfig, RopeScaling
from model.transformer import Transformer

__all__ = ["KVCache", "LoraConfig", "ModelConfig", "RopeScaling", "Transformer"]
