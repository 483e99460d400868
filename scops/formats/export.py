"""Another name for `scops.export`, which released programs use."""

from scops.export import export_model

__all__ = ["export_model"]
