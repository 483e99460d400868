"""From files of text or conversations to batches of NumPy arrays."""

from scops.data.bpe import train_tokenizer
from scops.data.dataset import Batch, Dataset, Stats
from scops.data.splits import open_dataset, open_evaluation

__all__ = ["Batch", "Dataset", "Stats", "open_dataset", "open_evaluation", "train_tokenizer"]
