"""What the user must be told about how rows were read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from scops.errors import UserError

logger = logging.getLogger(__name__)

MOST_WARNINGS = 50


@dataclass
class Remarks:
    """Warnings are gathered, so that each is shown once and can be stored beside the tokens."""

    lenient: bool = False
    place: str = ""  # the `file:line` being read
    warnings: dict[str, tuple[str, int]] = field(default_factory=dict)  # first place and count
    corrected: bool = False  # See `Dataset.corrected`.

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Names the row in warnings and errors."""
        self.place = place
        try:
            yield
        except RecursionError:
            raise UserError(f"{place}: the row is nested too deeply.") from None
        except UserError as error:
            raise UserError(f"{place}: {error}") from None

    def warn(self, text: str) -> None:
        if text in self.warnings or len(self.warnings) < MOST_WARNINGS:
            place, count = self.warnings.get(text, (self.place, 0))
            self.warnings[text] = place, count + 1

    def refuse(self, text: str) -> None:
        """For a field that cannot be honoured. A lenient reading warns, and goes on without it."""
        if not self.lenient:
            raise UserError(text)
        self.warn(text)

    def show(self) -> None:
        for text, (place, count) in self.warnings.items():
            repeats = f" (and {count - 1:,} more)" if count > 1 else ""
            logger.warning("%s%s", f"{place}{repeats}: " if place else "", text)
