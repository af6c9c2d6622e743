"""Text as it would be in any run of the same failure, and its size in a language model's tokens."""

import re

from keyrun.model import contract
from keyrun.model.text import printable

MAX_MESSAGE = 300

_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d+)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?"
_UNIT = r"(?:ns|[µμu]s|ms|s|secs?|seconds?|milliseconds?|mins?|minutes?)\b"
_SPAN = rf"(?:\d+h ?)?(?:\d+m ?)?\d+(?:\.\d+)? ?{_UNIT}"
_VARYING = [
    (re.compile(pattern), instead)
    for pattern, instead in (
        (rf"\b\d{{4}}[-/]\d\d[-/]\d\d[T _]{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d)?(?: UTC)?(?: m=[+-][\d.]+)?", "<time>"),
        (
            rf"\b{_DAY}(?:{_MONTH} +\d\d?,?|\d\d? {_MONTH})(?: \d{{4}})? {_CLOCK}(?: [A-Z]{{2,3}})*(?: \d{{4}})?",
            "<time>",
        ),
        (rf"(?<![\w:.]){_CLOCK}(?![\w:])", "<time>"),
        (r"(?<![\w.])(?:1[7-9]|2[01])\d{8}(?:\d{3}){0,3}(?:\.\d+)?\b", "<time>"),
        (r"\([\d.]+=setup\[[\d.]+\]\+cmd\[[\d.,]*\] seconds\)", "(<duration>)"),  # tox
        # A whole number of seconds is more often part of the message than a measurement, unless its place says so.
        (rf"(?i)((?:\b(?:in|took|after|elapsed|time|duration|real|user|sys)[:=]?\s+|[(\[])){_SPAN}", r"\1<duration>"),
        (rf"(?<![\w.])(?:\d+h)?(?:\d+m)?\d+\.\d+ ?{_UNIT}|(?<= )\d+ ?ms$", "<duration>"),
        (r"(\bduration_ms:? )[\d.]+", r"\1<duration>"),
        (r"\b0x[0-9a-fA-F]{9,16}\b|(?<=\bat )0x[0-9a-fA-F]+\b|(?<=[\w;]@)[0-9a-f]{6,8}\b", "<address>"),
        (r"(?<=\.\.\.)x?[0-9a-f]{5,16}(?=>)", "<address>"),  # as pytest shortens one
        (r"\b(localhost|127\.0\.0\.1|0\.0\.0\.0)(:|', )[3-6]\d{4}\b", r"\1\2<port>"),
        (r"(?i)\b(goroutine |pid[ =:]+|node:(?=\d)|seed[ =:]+|popen-gw|pytest-(?=\d))\d+", r"\1<n>"),
        (r"(thread '.{0,200}?' \()\d+|(==)\d+(?===)|([\[']gw)\d+", r"\1\2\3<n>"),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "<uuid>"),
        (r"(?<![\w.])/tmp/(?!home\b|pytest-of-)[\w.+@-]+", "/tmp/<name>"),
        (r"\btmp(?=[a-z]*[\d_])[a-z0-9_]{8}\b|\btmp\.\w{10}\b|\.tmp\w{6}\b", "<name>"),
    )
]
_PIECES = re.compile(r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}|\d| {2,8}|[^ ]", re.ASCII)


def stable(line: str) -> str:
    line = printable(line).replace(contract.WORKSPACE + "/", "")
    for pattern, instead in _VARYING:
        line = pattern.sub(instead, line)
    return line.rstrip()


def message(text: str) -> str:
    return clipped(stable(text.strip().partition("\n")[0][: 4 * MAX_MESSAGE]), MAX_MESSAGE)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def count_tokens(text: str) -> int:
    """Errs upwards for today's models, which cut text in different ways."""
    pieces = _PIECES.findall(text)
    return max(len(pieces) + len(text.encode()) - len(text), -(-len(text) // 4))
