"""Fitting what a task printed into a forge's fields."""

import re

from keyrun.model.ids import digest_of
from keyrun.model.text import printable

_CUT = "…"


def block(text: str, limit: int) -> str:
    """The limit is in bytes: GitHub documents characters, and bytes satisfy either reading."""
    data = printable(text).strip().encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    return data[: limit - len(_CUT.encode())].decode(errors="ignore") + _CUT


def line(text: str, limit: int) -> str:
    # GitHub's short columns refuse characters of four bytes, such as emoji.
    text = re.sub("[\ud800-\udfff\U00010000-\U0010ffff]", "?", " ".join(printable(text).split()))
    return text if len(text) <= limit else text[: limit - 1] + _CUT


def context(text: str) -> str:
    """A name that had to change ends in a digest, so that no check can report for another."""
    if line(text, 255) == text:
        return text
    return f"{line(text, 238)} {digest_of(text.encode(errors='surrogatepass'))[:16]}"
