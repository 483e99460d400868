"""From bytes to text."""

import logging
import re

import chardet

from scops.errors import UserError

logger = logging.getLogger(__name__)

HEAD_BYTES = 1 << 20  # what is looked at to tell a file's encoding and kind
# Ordinary ASCII can pass for the first two. Windows-1252 reads all that Latin-1 does, and more.
NEVER_DETECTED = ("utf-7", "hz", "iso8859-1")
SURROGATE = re.compile("[\ud800-\udfff]")  # what a `str` can hold, and Unicode text cannot


def detect_encoding(data: bytes) -> str:
    """The codec for a file that starts with `data`."""
    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME,
        exclude_encodings=NEVER_DETECTED,
        max_bytes=HEAD_BYTES,
        compat_names=False,
    )["encoding"]
    # A file may go on in UTF-8 after an ASCII start, and chardet takes a coloured log for binary.
    return "utf-8" if found in (None, "ascii") else found


def name_unless_unicode(encoding: str, origin: object) -> None:
    if not encoding.startswith("utf"):
        logger.warning(
            "%s is not Unicode, and is read as %s. If that is wrong, save it as UTF-8.",
            origin,
            encoding,
        )


def decode(data: bytes, origin: object) -> str:
    """The text, less a byte-order mark. `origin` names it in messages."""
    encoding = detect_encoding(data)
    name_unless_unicode(encoding, origin)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{origin} is not {encoding.upper()} text: see byte {error.start}"
        ) from None
