"""How far one model's predictions are from another's."""

from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from model import Transformer
from scops.formats import LoadedModel

PROBE_LENGTH = 512
# Chapters of Python's language reference: real prose that needs no download.
PROBE_TOPICS = ("execmodel", "objects")


class Distance(NamedTuple):
    kl: float  # the mean, in nats a token
    top1_agreement: float  # the share of positions with the same likeliest token


def probe_text() -> str:
    return "\n".join(topics[name] for name in PROBE_TOPICS)


def probe_tokens(model: LoadedModel) -> np.ndarray:
    """The start of the probe text, or seeded random ids for a model that has no tokenizer."""
    length = min(PROBE_LENGTH, model.config.max_length)
    if model.tokenizer is None:
        return np.random.default_rng(0).integers(
            model.config.vocab_size, size=length, dtype=np.int32
        )
    return np.array(model.tokenizer.encode(probe_text())[:length], np.int32)


def predict(
    model: LoadedModel, tokens: np.ndarray, dtype: DTypeLike, kernels: str = "auto"
) -> np.ndarray:
    """Log-probabilities [length, vocabulary], on the host: the device may not hold two models."""
    return np.asarray(
        _log_probabilities(model.transformer(dtype, kernels), model.variables, tokens)
    )


@partial(jax.jit, static_argnames="transformer")
def _log_probabilities(
    transformer: Transformer, variables: dict[str, Any], tokens: jax.Array
) -> jax.Array:
    logits: Any = transformer.apply(variables, tokens[None])
    return jax.nn.log_softmax(logits[0])


def distance(reference: np.ndarray, other: np.ndarray) -> Distance:
    """KL(reference ‖ other), from two results of `predict`."""
    kl = np.mean(
        [np.exp(p, dtype=np.float64) @ (p - q) for p, q in zip(reference, other, strict=True)]
    )
    agreement = np.mean(reference.argmax(axis=1) == other.argmax(axis=1))
    # Rounding can take a tiny KL below zero.
    return Distance(float(np.maximum(kl, 0)), float(agreement))
