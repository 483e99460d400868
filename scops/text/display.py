"""Showing text that a model or a data set wrote."""


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
