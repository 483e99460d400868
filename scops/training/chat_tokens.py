"""Noticing a base model that cannot learn the chat format through an adapter.

LoRA leaves the head frozen. A token that pretraining never saw was only ever pushed down, like
every other unseen token, so their rows in the head end up nearly the same. No adapter on the layers
can then make the model write one of them rather than another, and it never ends its turn.
"""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from model import LoraConfig
from model.lora import EMBEDDING, HEAD
from pallas_ops.weights import Weight, take
from scops.data import Dataset
from scops.formats import LoadedModel
from scops.text import Tokenizer
from scops.training.placement import everywhere

logger = logging.getLogger(__name__)

# A row counts as untrained if TWINS others lie within NEARNESS times its median distance to all
# rows. For <|im_end|> the ratio is 0.02 in SmolLM2-135M, and 0.15 in its Instruct version.
TWINS = 3
NEARNESS = 0.06
BLOCK_ROWS = 1024
SAMPLED_ROWS = 8


def warn_of_untrained_chat_tokens(
    base: LoadedModel,
    tokenizer: Tokenizer,
    data: Dataset,
    mesh: Mesh | None = None,
    lora: LoraConfig | None = None,
) -> None:
    sample = data.batch(0, SAMPLED_ROWS)
    added = tokenizer.backend.get_added_tokens_decoder()
    name = EMBEDDING if base.config.tied_embeddings else HEAD
    if lora and (lora.adapts(HEAD) or {name, HEAD} & set(lora.modules_to_save)):
        return
    frozen = added.keys() - set(lora.tokens if lora else ())
    taught = sorted(frozen & set(sample.targets[sample.mask].tolist()))
    if not taught:
        return
    head = base.params[name]["weight"]
    distances = np.sort(everywhere(_distances(head, jnp.array(taught)), mesh), axis=0)
    has_twins = distances[TWINS] <= NEARNESS * np.median(distances, axis=0)
    if untrained := np.compress(has_twins, taught).tolist():
        logger.warning(
            "%s seems never to have been trained on %s, and LoRA leaves the embeddings frozen, "
            "so the tuned model may never end its turn. Start from the model's Instruct version, "
            "or train those rows too with 'lora.tokens=%s'.",
            base.source,
            ", ".join(added[token].content for token in untrained),
            untrained,
        )


@jax.jit
def _distances(head: Weight, tokens: jax.Array) -> jax.Array:
    """[vocabulary, tokens], by blocks of rows, so that a packed head is never whole in float32."""
    size = head.shape[0]
    blocks = jnp.minimum(jnp.arange(size + -size % BLOCK_ROWS), size - 1).reshape(-1, BLOCK_ROWS)
    distances = jax.lax.map(
        lambda ids: jnp.linalg.norm(take(head, ids)[:, None] - take(head, tokens), axis=-1), blocks
    )
    return distances.reshape(-1, len(tokens))[:size]
