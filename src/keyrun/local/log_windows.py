"""Some lines of a task's log, and a search in it. Neither holds more than a little of it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from keyrun.local.history import execution_of, find_task, never_executed
from keyrun.local.logs import UNTRUSTED
from keyrun.local.view import RunView
from keyrun.model.text import printable
from keyrun.model.units import KIB, MIB
from keyrun.store.indexed_log import IndexedLog

WINDOW = 300
LINE_WIDTH = 4 * KIB
MAX_MATCHES = 100
MAX_SEARCHED = 256 * MIB

_BEFORE = 40
_CONTEXT = 120


class Line(NamedTuple):
    number: int
    text: str
    is_cut: bool


@dataclass(frozen=True)
class LogWindow:
    lines: list[Line]
    total_lines: int
    size: int
    is_live: bool
    untrusted: str = UNTRUSTED


@dataclass(frozen=True)
class LogMatches:
    matches: list[Line]
    next_line: int | None
    """Where to go on, if the search stopped before the end."""
    untrusted: str = UNTRUSTED


def log_window(view: RunView, task: str, *, first: int | None = None, around: int | None = None) -> LogWindow:
    """With neither line, it is the end."""
    log, is_live = _opened(view, task)
    with closing(log):
        start = first or (around - _BEFORE if around else log.lines)
        start = max(1, start if first and first <= log.lines else min(start, log.lines - WINDOW + 1))
        lines = enumerate(log.read(start, WINDOW, LINE_WIDTH), start)
        return LogWindow(
            [Line(n, b.decode(errors="replace"), cut) for n, (b, cut) in lines], log.lines, log.size, is_live
        )


def search_log(view: RunView, task: str, text: str, first: int = 1) -> LogMatches:
    """For the text as it is, in any case, with colours left out."""
    matches: dict[int, Line] = {}
    number, searched, carried = first, 0, ""
    with closing(_opened(view, task)[0]) as log:
        for piece in log.pieces(first):
            if searched > MAX_SEARCHED and not carried:
                return LogMatches(list(matches.values()), number)
            decoded = piece.decode(errors="replace")
            decoded = carried + (printable(decoded) if "\x1b" in decoded else decoded)
            for match in _matches(decoded, text.lower(), number):
                if len(matches) == MAX_MATCHES and match.number not in matches:
                    return LogMatches(list(matches.values()), match.number)
                matches.setdefault(match.number, match)
            number, searched = number + piece.count(b"\n"), searched + len(piece)
            carried = decoded[-len(text) :].rpartition("\n")[2]
    return LogMatches(list(matches.values()), None)


def _matches(text: str, sought: str, first: int) -> Iterator[Line]:
    if sought in text.lower():
        for number, line in enumerate(text.split("\n"), first):
            if (at := line.lower().find(sought)) >= 0:
                shown = line[max(0, at - _CONTEXT) : at + len(sought) + _CONTEXT]
                yield Line(number, printable(shown), len(shown) < len(line))


def _opened(view: RunView, name: str) -> tuple[IndexedLog, bool]:
    ended = view.session.store.history.task(view.run, name)
    if not (ended and ended.execution):  # a canceled task takes a moment to stop
        so_far = view.log_so_far(name)
        if so_far is not None or (view.is_unfinished and not ended and name in view.planned.graph):
            return IndexedLog.of_bytes(so_far or b""), True
    task = find_task(view.session, name, view.run.id)[1]
    if (execution := execution_of(view.session, task)) is None:
        raise never_executed(view.run, task, "log")
    return IndexedLog.of_blob(view.session.store, execution.log), False
