"""A log's lines as markup. Colours become classes, and every other escape code is left out."""

import re
from collections.abc import Iterable, Iterator

from markupsafe import Markup, escape
from rich.ansi import AnsiDecoder
from rich.color import Color, ColorSystem
from rich.style import Style

from keyrun.local.log_windows import Line
from keyrun.model.text import escaped, printable

_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,64}m)")


def coloured(lines: Iterable[Line]) -> Iterator[tuple[Line, Markup]]:
    """As on a terminal, a colour lasts past the end of its line, and a carriage return starts the line again."""
    decoder, classes = AnsiDecoder(), ""
    for line in lines:
        parts: list[Markup] = []
        is_back_at_start = False
        for position, piece in enumerate(_COLOUR.split(line.text)):
            if position % 2:
                decoder.decode_line(piece if piece != "\x1b[m" else "\x1b[0m")
                classes = _classes(decoder.style)
                continue
            for returns, stretch in enumerate(piece.split("\r")):
                is_back_at_start |= returns > 0
                if text := escaped(printable(stretch)):
                    if is_back_at_start:
                        parts, is_back_at_start = [], False
                    parts.append(_span(classes, text))
        yield line, Markup().join(parts)


def _span(classes: str, text: str) -> Markup:
    return Markup('<span class="{}">{}</span>').format(classes, text) if classes else escape(text)


def _classes(style: Style) -> str:
    names = [name for name in ("bold", "dim", "italic", "underline") if getattr(style, name)]
    for prefix, colour in (("fg", style.color), ("bg", style.bgcolor)):
        names += [f"{prefix}{_hue(colour)}"] if colour and not colour.is_default else []
    return " ".join(names)


def _hue(colour: Color) -> int:
    """One of eight, each of which can be read on the log's background."""
    return (colour.downgrade(ColorSystem.STANDARD).number or 0) % 8
