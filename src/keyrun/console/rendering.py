"""Templates, and how values are written in them. Whatever a template prints is text, unless it is a part's markup."""

import json
import math
import re
import time
from datetime import datetime
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from keyrun.admission.prices import dollars
from keyrun.console import assets, drawing, plots
from keyrun.console.colours import coloured
from keyrun.forge.catalog import declared
from keyrun.model import wording
from keyrun.model.results import LIVE_LOG_SIZE
from keyrun.model.text import escaped
from keyrun.model.units import format_size, format_span

_AGES = ((86_400, "day"), (3600, "hour"), (60, "minute"))


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{template}.html").render(values)


def _as_text(value: object) -> object:
    return escaped(value) if type(value) is str else "" if value is None else value


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else format_span(seconds)


def _dollars(amount: float | None) -> str:
    if amount is None:
        return ""
    return dollars(amount if amount >= 1 or not amount else round(amount, 2 - math.floor(math.log10(abs(amount)))))


def _figure(number: float | None) -> str:
    """As it would be typed."""
    return "" if number is None else f"{number:.12g}"


def _ago(timestamp: str | None) -> Markup:
    if timestamp is None:
        return Markup()
    age = time.time() - datetime.fromisoformat(timestamp).timestamp()
    span = next((wording.counted(int(abs(age) / size + 0.25), unit) for size, unit in _AGES if abs(age) >= size), None)
    said = "just now" if span is None else f"{span} ago" if age > 0 else f"in {span}"
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(timestamp, said)


def _labelled(rows: Markup, headings: list[str]) -> Markup:
    """On a phone a row wraps, so each cell carries its heading."""
    labels = cycle("" if each[0] == "." else Markup(' data-label="{}"').format(each.lstrip(">")) for each in headings)
    return Markup(re.sub(r"<td\b", lambda _: f"<td{next(labels)}", str(rows)))


def _prose(text: str) -> Markup:
    """keyrun's messages put commands between backticks."""
    pieces = enumerate(re.split(r"`([^`]+)`", escaped(text)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if n % 2 else piece for n, piece in pieces)


def _sentence(text: str) -> str:
    """A name or an address at its start keeps its case."""
    begun = text[0].upper() + text[1:] if re.match(r"[a-z]+\b(?![-:/._]\S)", text) else text
    return begun if text.endswith((".", "?")) else f"{begun}."


def _ref(ref: str) -> str:
    if pull := re.fullmatch(r"refs/pull/([1-9]\d*)/(?:head|merge)", ref):
        return f"#{pull[1]}"
    if own := re.fullmatch("refs/keyrun/(culprit|delivery)/(.+)", ref):
        return f"a search of {own[2]}" if own[1] == "culprit" else f"a delivery to {own[2]}"
    return "a remote run" if ref.startswith("refs/keyrun/") else ref.removeprefix("refs/heads/")


def _share(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.2f}%"


def _rate(rate: float | None) -> str:
    """It is 100% only if it is all."""
    return "" if rate is None else f"{math.floor(round(rate * 1000, 6)) / 10:g}%"


_ENVIRONMENT = Environment(
    loader=PackageLoader("keyrun.console"), autoescape=True, undefined=StrictUndefined, finalize=_as_text,
    trim_blocks=True, lstrip_blocks=True, auto_reload=False,
)  # fmt: skip
_ENVIRONMENT.filters |= {
    "ago": _ago,
    "coloured": coloured,
    "command": wording.command,
    "counted": lambda number, noun, plural=None: f"{number:,} {noun if number == 1 else plural or f'{noun}s'}",
    "dollars": _dollars,
    "duration": _duration,
    "figure": _figure,
    "json": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "labelled": _labelled,
    "money": wording.money,
    "pairs": lambda table: "\n".join(f"{name} = {value}" for name, value in table.items()),
    "number": "{:,}".format,
    "prose": _prose,
    "rate": _rate,
    "reason": wording.reason,
    "ref": _ref,
    "sentence": _sentence,
    "share": _share,
    "size": format_size,
    "whole": "{:,.0f}".format,
}
_ENVIRONMENT.globals |= {
    "asset": assets.address,
    "bars": plots.bars,
    "draw": drawing.draw,
    "forges": lambda: [(name, kind.title) for name, kind in declared().items()],
    "live_log_size": LIVE_LOG_SIZE,
    "memory_of": wording.memory_of,
}
