"""Results as JSON, and as plain tables, which read the same on a terminal and in a file."""

import json
from collections.abc import Iterable, Sequence


def print_json(result: object) -> None:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)
    print(json.dumps(finite), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_column: int = 0) -> str:
    """Text is set to the left, and numbers to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{'<' if at == text_column else '>'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
