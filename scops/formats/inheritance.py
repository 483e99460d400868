"""What a tokenizer that replaces a model's own takes over from it."""

import dataclasses

from scops.text import Tokenizer


def inheriting(own: Tokenizer, base: Tokenizer) -> Tokenizer:
    """With the base's stop ids, and its template, special ids and defaults where it has none."""

    def own_id(token: int | None) -> int | None:
        spelling = None if token is None else base.backend.id_to_token(token)
        return None if spelling is None else own.backend.token_to_id(spelling)

    chat = own if own.chat_template else base
    return dataclasses.replace(
        own,
        chat_template=chat.chat_template,
        named_templates={**chat.named_templates, **own.named_templates},
        template_defaults=chat.template_defaults,
        bos_id=own_id(base.bos_id) if own.bos_id is None else own.bos_id,
        eos_id=own_id(base.eos_id) if own.eos_id is None else own.eos_id,
        pad_id=own_id(base.pad_id) if own.pad_id is None else own.pad_id,
        stop_ids=(*own.stop_ids, *(id_ for id_ in map(own_id, base.stop_ids) if id_ is not None)),
        special_tokens={**base.special_tokens, **own.special_tokens},
        generation_defaults={**base.generation_defaults, **own.generation_defaults},
    )
