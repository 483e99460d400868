"""From text and conversations to token ids, and back."""

from scops.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
