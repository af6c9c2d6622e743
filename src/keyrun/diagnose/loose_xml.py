"""The known elements of a document that is not well-formed. XML parsers give up on it, or drop what follows a fault."""

import html
import re
from collections.abc import Iterable
from typing import Protocol

_ATTRIBUTE = re.compile(r"""(?<![\w:.-])([\w:.-]+)\s*=\s*(?:"([^"]*)"|'([^']*)')""")


class Target(Protocol):
    def start(self, tag: str, attributes: dict[str, str]) -> None: ...
    def data(self, text: str) -> None: ...
    def end(self, tag: str) -> None: ...


def read_loosely(text: str, tags: Iterable[str], target: Target) -> None:
    """Any other markup counts as text."""
    # An atomic group, because *+ on a group goes wrong in Python 3.11.2.
    attributes = r"""(?>(?:\s+[\w:.-]+\s*=\s*(?:"[^"]{0,100000}+"|'[^']{0,100000}+'))*)\s*/?(?=>)|[^<>]*+"""
    pieces = re.compile(rf"<!\[CDATA\[(.*?)(?:\]\]>|\Z)|<(/?)({'|'.join(tags)})(?=[\s/>])({attributes})>?", re.DOTALL)
    position = 0
    for piece in pieces.finditer(text):
        target.data(_unescaped(text[position : piece.start()]))
        position = piece.end()
        literal, closes, tag, rest = piece.groups()
        if tag is None:
            target.data(literal)
            continue
        if not closes:
            target.start(tag, {name: _unescaped(one or other) for name, one, other in _ATTRIBUTE.findall(rest)})
        if closes or rest.endswith("/"):
            target.end(tag)
    target.data(_unescaped(text[position:]))


def _unescaped(text: str) -> str:
    """Python refuses to read a number of thousands of digits."""
    return html.unescape(re.sub(r"&(?=#\d{20})", "&amp;", text))
