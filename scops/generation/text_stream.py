"""Token ids to text, as they arrive."""

from collections.abc import Sequence

from scops.text.tokenizer import BYTE_TOKEN, Tokenizer


class TextStream:
    """Its pieces join to what decoding at once gives, up to the first stop string.

    It holds back a character whose bytes have not all come, and text that may become a stop string.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), *, mid_text: bool = False
    ) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        # SentencePiece drops the space that opens a text, so later tokens are decoded after a stand-in for the rest.
        self._stand_in = tokenizer.encode("a", add_special_tokens=False)
        self._before = self._stand_in if mid_text else []
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """The text that this token settles."""
        self._pending.append(token)
        text = self._pending_text()
        # SentencePiece decodes a run of byte tokens as a whole.
        if text.endswith("\ufffd") or BYTE_TOKEN.fullmatch(
            self._tokenizer.backend.id_to_token(token) or ""
        ):
            # Nothing settles yet, unless a stop string is already whole: a newline may be a byte token.
            stops_here = any(stop in self._held + text.rstrip("\ufffd") for stop in self._stops)
            return self.finish() if stops_here else ""
        text = self._settle(text)
        if self.stopped:
            return text
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        cut = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Whatever was held back."""
        return self._settle(self._pending_text())

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._before + self._pending)[len(decode(self._before)) :]

    def _settle(self, fresh: str) -> str:
        text = self._held + fresh
        self._before, self._pending, self._held = self._stand_in, [], ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        return text
