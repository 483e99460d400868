"""Tokenize files once, streaming, into arrays that are memory-mapped from the cache."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scops.data.cache import cached_from
from scops.data.chat import Transcriber
from scops.data.files import DataFile
from scops.data.reader import BREAKS, Item, Piece, read
from scops.data.shapes import Conversation, RowShapes
from scops.errors import UserError
from scops.text import Tokenizer
from scops.text.encoding import name_unless_unicode

log = logging.getLogger(__name__)

GROUP_CHARACTERS = 1 << 20  # handed to the tokenizer at once, which spreads them over every core
GROUPS_IN_FLIGHT = 3  # so that it has work while Python reads the next group and stores the last

EXAMPLE = np.dtype([("length", "<i8"), ("targets", "<i8"), ("row", "<i8")])
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Corpus:
    """Documents or conversations, end to end. Text has `tokens` alone."""

    tokens: np.ndarray
    is_target: np.ndarray  # a flag a token
    examples: np.ndarray  # an EXAMPLE each; `row` numbers the conversation that it came from
    conversations: int  # 0 for text
    digest: str  # of the arrays, so the same for files that differ only in how they were saved


class Rendered(NamedTuple):
    text: str
    targets: list[tuple[int, int]]
    row: int


def prepare(
    files: Sequence[DataFile],
    shapes: RowShapes,
    tokenizer: Tokenizer,
    root: Path,
    *,
    verbatim: bool = False,
) -> Corpus:
    def build(folder: Path) -> None:
        with closing(
            read(files, shapes, "Tokenizing", verbatim=verbatim)
        ) as items:  # An error ends the bar too.
            _write(folder, items, tokenizer)

    for file in files:
        name_unless_unicode(file.encoding, file.path)
    folder = cached_from(
        files, root, "tokens", [shapes.fields, tokenizer.fingerprint, verbatim], build
    )
    arrays = {name: _mapped(folder / name, dtype) for name, dtype in _dtypes(tokenizer).items()}
    return Corpus(**arrays | json.loads((folder / "corpus.json").read_text()))


def _dtypes(tokenizer: Tokenizer) -> dict[str, np.dtype]:
    tokens = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    return {"tokens": tokens, "is_target": np.dtype(bool), "examples": EXAMPLE}


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    # As a plain array: slicing an np.memmap costs several times more.
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _write(folder: Path, items: Iterator[Item], tokenizer: Tokenizer) -> None:
    first = next(items)
    stream, conversations = chain([first], items), 0

    def counted() -> Iterator[Item]:
        nonlocal conversations
        for item in stream:
            conversations += 1
            yield item

    if isinstance(first.value, Conversation):
        groups = _in_parallel(partial(_encode_chat, tokenizer), _rendered(counted(), tokenizer))
    else:
        groups = _in_parallel(_TextEncoder(tokenizer), (item.value for item in stream))

    dtypes = _dtypes(tokenizer)
    digests = {name: hashlib.sha256() for name in dtypes}
    with ExitStack() as stack:
        outputs = {name: stack.enter_context((folder / name).open("wb")) for name in dtypes}
        for group in groups:
            for name, array in group.items():
                data = array.astype(dtypes[name]).tobytes()
                outputs[name].write(data)
                digests[name].update(data)
    digest = hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest()
    (folder / "corpus.json").write_text(
        json.dumps({"conversations": conversations, "digest": digest})
    )


def _in_parallel(encode: Callable[[list[Any]], Arrays], units: Iterable[Any]) -> Iterator[Arrays]:
    """Encode groups of units in order, with a bounded number of them in memory."""
    pending: deque[Future[Arrays]] = deque()
    group, size = [], 0
    with ThreadPoolExecutor(GROUPS_IN_FLIGHT) as pool:
        for unit in units:
            group.append(unit)
            size += len(unit.text) + 32  # Even the shortest text has a cost.
            if size >= GROUP_CHARACTERS:
                pending.append(pool.submit(encode, group))
                group, size = [], 0
                if len(pending) == GROUPS_IN_FLIGHT:
                    yield pending.popleft().result()
        pending.append(pool.submit(encode, group))
        yield from (future.result() for future in pending)


class _TextEncoder:
    """Each document gets the special tokens that the tokenizer adds by default, and ends with one EOS."""

    # SentencePiece puts a space before a text. A piece from the middle of a document is encoded behind this word,
    # which takes that space and is then dropped.
    LEAD = "a"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._lead_tokens = len(tokenizer.encode(self.LEAD, add_special_tokens=False))
        self._before, after = default_special_tokens(tokenizer)
        self._after = after or ([] if tokenizer.eos_id is None else [tokenizer.eos_id])

    def __call__(self, pieces: list[Piece]) -> Arrays:
        leads = [not piece.first and piece.text[:1] in BREAKS for piece in pieces]
        texts = [self.LEAD * lead + piece.text for piece, lead in zip(pieces, leads, strict=True)]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids: list[int] = []
        for piece, lead, encoding in zip(pieces, leads, encodings, strict=True):
            ids += self._before * piece.first
            ids += encoding.ids[self._lead_tokens * lead :]
            ids += self._after * piece.last
        return {"tokens": np.array(ids, np.uint32)}


def default_special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before and after a text."""
    encoding = tokenizer.backend.encode("a")
    added = encoding.special_tokens_mask
    return encoding.ids[: added.index(0)], encoding.ids[len(added) - added[::-1].index(0) :]


def _rendered(items: Iterable[Item], tokenizer: Tokenizer) -> Iterator[Rendered]:
    transcribe, silent = Transcriber(tokenizer), 0
    for row, (place, conversation) in enumerate(items):
        assert isinstance(conversation, Conversation)
        try:
            transcripts = transcribe(conversation)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        if not transcripts and (silent := silent + 1) <= 3:
            log.warning("%s: the row has no prompt with a reply, and is dropped.", place)
        yield from (Rendered(*transcript, row) for transcript in transcripts)


def _encode_chat(tokenizer: Tokenizer, group: list[Rendered]) -> Arrays:
    ids: list[int] = []
    flags, examples = [np.empty(0, bool)], []
    encodings = tokenizer.backend.encode_batch(
        [example.text for example in group], add_special_tokens=False
    )
    for example, encoding in zip(group, encodings, strict=True):
        own = encoding.ids
        bos = tokenizer.missing_bos(own)
        starts, ends = np.array([(0, 0)] * len(bos) + encoding.offsets).T
        is_target = np.zeros(len(starts), bool)
        for start, end in example.targets:
            is_target |= (ends > start) & (starts < end)
        is_target[0] = False  # Nothing comes before it to predict it from.
        ids += bos + own
        flags.append(is_target)
        examples.append((len(is_target), is_target.sum(), example.row))
    return {
        "tokens": np.array(ids, np.uint32),
        "is_target": np.concat(flags),
        "examples": np.array(examples, EXAMPLE),
    }
