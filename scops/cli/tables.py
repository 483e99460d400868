"""Plain tables, which read the same on a terminal and in a file."""

from collections.abc import Iterable, Sequence


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: Sequence[int] = (0,)
) -> str:
    """Text is set to the left, and numbers to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [
        f"{'<' if index in text_columns else '>'}{width}" for index, width in enumerate(widths)
    ]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
