"""The few lines of a log that show why it failed."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from keyrun.diagnose.findings import Excerpt, Span
from keyrun.diagnose.scan import MAX_LINE, line_text
from keyrun.diagnose.stable import clipped, count_tokens, stable
from keyrun.diagnose.tools.go import event_text

MAX_TOKENS = 1000

Log = Callable[[], Iterable[bytes]]

_REACH = 120
_LINE_TOKENS, _STATING_LINE_TOKENS = 100, 300
_ALWAYS_AFTER = 3


def excerpt(log: Log, first: int, last: int, errors: Sequence[Span]) -> Excerpt:
    """Of lines `first` to `last`: the first error's and, room allowing, the next errors'. With none, the end."""
    at, start, end = (errors[0].at, errors[0].start, errors[0].end + _ALWAYS_AFTER) if errors else (last, first, last)
    low, high = max(first, at - _REACH), min(last, at + _REACH)
    lines = dict(_lines(log(), low, high))
    if at not in lines:
        return Excerpt("", first, first - 1)
    lines = {n: _fitted(text, _STATING_LINE_TOKENS if n == at else _LINE_TOKENS) for n, text in lines.items()}
    top = bottom = at
    room = MAX_TOKENS - count_tokens(lines[at])

    def take(number: int) -> bool:
        nonlocal room
        if number not in lines or (cost := count_tokens(lines[number] + "\n")) > room:
            return False
        room -= cost
        return True

    may_rise = may_sink = True
    while may_rise or may_sink:
        bottom += (may_sink := may_sink and bottom < end and take(bottom + 1))
        top -= (may_rise := may_rise and top > start and take(top - 1))
    further = max((error.end for error in errors if error.at <= high), default=bottom)
    while bottom < further and take(bottom + 1):
        bottom += 1
    while bottom > at and not lines[bottom]:
        bottom -= 1
    return Excerpt("\n".join(lines[number] for number in range(top, bottom + 1)), top, bottom)


def _lines(chunks: Iterable[bytes], first: int, last: int) -> Iterator[tuple[int, str]]:
    number, partial = 1, b""
    for chunk in chunks:
        if number + (ends := chunk.count(b"\n")) < first:
            number += ends
            continue
        *whole, rest = chunk.split(b"\n")
        for piece in whole:
            if number >= first:
                yield number, line_text(partial + piece)
            if number >= last:
                return
            number, partial = number + 1, b""
        partial += rest[: MAX_LINE - len(partial)]
    if partial:
        yield number, line_text(partial)


def _fitted(line: str, tokens: int) -> str:
    event = event_text(line)
    text = stable(event[1].replace("\n", " ") if event else line)
    while count_tokens(text) > tokens:
        text = clipped(text, len(text) * 3 // 4)
    return text
