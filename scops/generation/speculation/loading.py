"""From what `--draft` names to a drafter."""

import logging
from pathlib import Path

from model import Transformer
from model.mtp import PredictionBlock, block_config
from scops.errors import UserError
from scops.formats import LoadedModel, load_model
from scops.formats.mtp import is_mtp_file, load_mtp
from scops.formats.source import locate
from scops.generation.speculation.backoff import Backoff
from scops.generation.speculation.drafter import Draft
from scops.generation.speculation.networks import Mtp, SmallerModel
from scops.generation.speculation.ngram import Ngram

logger = logging.getLogger(__name__)


def load_draft(
    source: str | Path | None, tokens: int | None, model: LoadedModel, like: Transformer
) -> Draft | None:
    """`ngram`, `mtp`, an MTP block's own GGUF, or any MODEL. It runs in the way of `like`."""
    if source is None:
        return None
    draft = _read(source, tokens, model, like)
    if not Backoff.of(like, draft).can_pay:
        logger.warning("Nothing will be drafted: the drafter is too large to save this model time.")
    return draft


def _read(source: str | Path, tokens: int | None, model: LoadedModel, like: Transformer) -> Draft:
    if source == "ngram":
        return Draft(Ngram(), tokens=tokens)
    file = None if source == "mtp" else _located(source)
    if file is None or is_mtp_file(file):
        params = load_mtp(model, like.dtype, file)
        logger.info("Drafting with the block for multi-token prediction.")
        block = PredictionBlock(block_config(model.config), like.dtype, like.kernels)
        return Draft(Mtp(block), {"params": params}, tokens)
    smaller = load_model(source, dtype=like.dtype)
    _require_same_tokens(smaller, model)
    drafter = SmallerModel(smaller.transformer(like.dtype, like.kernels))
    return Draft(drafter, smaller.variables, tokens)


def _located(source: str | Path) -> Path:
    try:
        return locate(source, model=False, adapter=False)
    except UserError as error:
        raise UserError(f"a draft is ngram, mtp or a model, and {error}") from None


def _require_same_tokens(draft: LoadedModel, model: LoadedModel) -> None:
    """Either may have more at the end, as the sizes and tunes of one family do."""
    if not (draft.tokenizer and model.tokenizer):
        lacking = model if draft.tokenizer else draft
        raise UserError(
            f"{lacking.source} has no tokenizer, so the vocabularies cannot be compared"
        )
    for token in range(min(draft.tokenizer.vocab_size, model.tokenizer.vocab_size)):
        drafts, models = (
            one.backend.id_to_token(token) for one in (draft.tokenizer, model.tokenizer)
        )
        if drafts != models:
            raise UserError(
                f"the draft {draft.source} has another vocabulary: its token {token} is "
                f"{drafts!r}, and the model's is {models!r}"
            )
