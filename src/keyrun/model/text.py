"""Text that came from a task or a file name."""

import re

_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """File names and logs must not be able to drive the terminal."""
    return _ESCAPES.sub("", text)


def field_text(text: str) -> str:
    """As a server takes a name: one short line, never empty."""
    return " ".join(escaped(text).split())[:200] or "unnamed"


def escaped(text: str) -> str:
    """For a page: controls, the marks that reorder text, and bytes that are not UTF-8, each spelled out."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)
