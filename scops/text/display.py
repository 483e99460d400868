"""Showing text that a model or a data set wrote."""

import textwrap


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def block_quote(text: str) -> str:
    """With a bar before each line, even a blank one."""
    return textwrap.indent(printable(text), "  │ ", lambda line: True)
