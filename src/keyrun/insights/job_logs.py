"""From the log of a whole job to the findings of the step that failed."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import IO, NamedTuple

from keyrun.diagnose import sameness
from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.findings import Findings
from keyrun.diagnose.scan import MAX_LINE, Scanner, line_text
from keyrun.diagnose.sources import Sources
from keyrun.diagnose.stable import stable
from keyrun.forge.actions_values import Step
from keyrun.insights.phrases import ALARMING, ALARMS
from keyrun.model import contract
from keyrun.model.ids import digest_of

_STAMP = re.compile(rb"(?:\xef\xbb\xbf)?(?:(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d+)?Z ?)?")
_MARK = re.compile(rb"##\[(\w+)\]")
_FIGURES = re.compile(r"(?:, estimated \d+ m?s|[\d\s=])+")
_BOILERPLATE = (b"Process completed with exit code", b"The operation was canceled.")
_MAX_KEPT, _MAX_TESTS, _MAX_DETAILS, _MAX_SECTIONS = 30, 100, 2000, 1000
_MAX_UNEXPLAINED = 500
_CHUNK = 1 << 18


class Reading(NamedTuple):
    findings: Findings
    errors: tuple[str, ...]
    """The last that the runner marked as such. They repeat most annotations."""
    alarms: dict[str, str]
    """By kind, the last line that sounded it."""
    details: dict[str, dict[str, int]]
    """Digests of `sameness.details`."""
    unexplained: tuple[str, ...] | None
    """Digests of the lines that no test accounts for: after a runner's summary, or else from the first error on.
    None if they are too many."""


@dataclass
class _Section:
    """A step's lines, after the header that quotes its script."""

    title: str
    first: int
    last_error: int = 0
    failed_at: float = 0


def read_log(log: IO[bytes], failed: Sequence[Step], repository: str, sources: Sources) -> Reading:
    """`repository` is the name without the owner, which the workspace's path has twice."""
    sections, errors, end = _outline(log)
    first, last = _range(sections, failed, end)
    alarms: dict[str, str] = {}
    scanner = Scanner()
    with tempfile.TemporaryFile() as plain:
        plain.writelines(_as_the_tools_wrote(log, first, last, repository))
        for chunk in _chunks(plain):
            scanner.feed(chunk)
            if any(map(chunk.lower().__contains__, ALARMING)):
                alarms |= _alarms(chunk)
        found = conclude(scanner, partial(_chunks, plain), {}, sources, passed=False)
        said = sameness.details(found, _lines(plain))
        start = scanner.seen.counted_at if found.only_tests_failed else _start_of_errors(found)
        rest = list(islice(_lines(plain), start, start + _MAX_UNEXPLAINED + 1))
    failing = list(found.failing.values())
    is_cut = found.is_cut or len(failing) > _MAX_TESTS or sum(map(len, said.values())) > _MAX_DETAILS
    shown = found.excerpt and found.excerpt._replace(
        first=found.excerpt.first + first - 1, last=found.excerpt.last + first - 1
    )
    kept = found._replace(
        tests=tuple(failing[:_MAX_TESTS]), excerpt=shown, is_cut=is_cut, signs=found.signs[:_MAX_DETAILS]
    )
    details = {} if is_cut else {test: {_short(line): n for line, n in lines.items()} for test, lines in said.items()}
    unexplained = sorted({_short(_FIGURES.sub(" ", stable(line_text(line))).strip()) for line in rest})
    return Reading(kept, tuple(errors), alarms, details, tuple(unexplained) if len(rest) <= _MAX_UNEXPLAINED else None)


def _start_of_errors(found: Findings) -> int:
    """A headline that names no file may come after the list of what is wrong."""
    above = 0 if found.first_error and found.first_error.path else _MAX_UNEXPLAINED // 2
    return max(0, (found.excerpt.first if found.excerpt else 1) - 1 - above)


def has_new_lines(now: Reading, before: Reading) -> bool:
    """A tool that keyrun does not know can tell of a further failure in any words."""
    return now.unexplained is None or before.unexplained is None or not set(now.unexplained) <= set(before.unexplained)


def has_new_errors(now: Reading, before: Reading) -> bool:
    has_grown = any(
        count > before.details.get(test, {}).get(line, 0)
        for test, lines in now.details.items()
        for line, count in lines.items()
    )
    endings = [[line for line in each.errors if line.encode().startswith(_BOILERPLATE)] for each in (now, before)]
    return has_grown or endings[0] != endings[1] or not sameness.is_nothing_new(now.findings, before.findings)


def _outline(log: IO[bytes]) -> tuple[list[_Section], list[str], int]:
    """The sections that have an error and then the last one, the errors, and the number of lines."""
    sections, errors, number, in_header = [_Section("", 1)], list[str](), 0, False
    for number, raw in enumerate(_lines(log), 1):
        if b"##[" not in raw:
            continue
        stamp, line = _unstamped(raw)
        if line.startswith(b"##[group]Run "):
            if not sections[-1].last_error or len(sections) > _MAX_SECTIONS:
                sections.pop()
            sections.append(_Section(line_text(line.removeprefix(b"##[group]")), number + 1))
            in_header = True
        elif in_header and line.startswith(b"##[endgroup]"):
            sections[-1].first, in_header = number + 1, False
        elif line.startswith((b"##[error]", b"##[warning]You are running out of disk")):
            errors = [*errors[1 - _MAX_KEPT :], line_text(line.partition(b"]")[2])[:1000]]
            if line.startswith(b"##[error]"):
                sections[-1].last_error, sections[-1].failed_at = number, _seconds(stamp)
    return sections, errors, number


def _range(sections: list[_Section], failed: Sequence[Step], end: int) -> tuple[int, int]:
    """An earlier step may have printed an error and passed, so the step's own time of ending tells which it is."""
    if not (erring := [section for section in sections if section.last_error]):
        return sections[-1].first, end
    if not failed:
        return erring[-1].first, erring[-1].last_error
    timely = [section for section in erring if section.failed_at >= failed[0].completed_at - 1] or erring[-1:]
    timely = [section for section in timely if section.failed_at <= failed[0].completed_at + 1] or timely
    named = [section for section in timely if section.title == failed[0].name]
    chosen = (named or timely)[0 if len(failed) > 1 else -1]
    return chosen.first, (erring[-1] if len(failed) > 1 else chosen).last_error


def _as_the_tools_wrote(log: IO[bytes], first: int, last: int, repository: str) -> Iterator[bytes]:
    """Line for line, so that numbers still find their place in the log."""
    name = re.escape(repository.encode())
    workspace = re.compile(
        rb"(?i)(?:(?<![\w./-])/(?:[\w.@-]+/){0,12}?(?:_?work|__w)/%s/%s/|\b[a-z]:[\\/]a[\\/]%s[\\/]%s[\\/])"
        % ((name,) * 4)
    )
    needle, in_header = repository.encode().lower(), False
    for number, raw in enumerate(_lines(log), 1):
        if number > last:
            return
        if number < first:
            continue
        line = _unstamped(raw)[1].rstrip(b"\r\n")
        in_header |= line.startswith(b"##[group]Run ")
        if mark := _MARK.match(line):
            in_header &= mark[1] != b"endgroup"
            line = b"" if mark[1] == b"debug" or line.startswith(_BOILERPLATE, mark.end()) else line[mark.end() :]
        if needle in line.lower():
            line = workspace.sub(f"{contract.WORKSPACE}/".encode(), line)
        yield b"\n" if in_header else line + b"\n"


def _alarms(chunk: bytes) -> dict[str, str]:
    text, found = chunk.decode(errors="replace"), {}
    for kind, pattern in ALARMS.items():
        if at := max((match.start() for match in pattern.finditer(text)), default=-1) + 1:
            line = text[text.rfind("\n", 0, at) + 1 :].partition("\n")[0]
            found[kind] = line_text(line.encode()).strip()[:300]
    return found


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    """Of a very long line, the start."""
    stream.seek(0)
    while line := stream.readline(2 * MAX_LINE):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = stream.readline(_CHUNK)
        yield line


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    stream.seek(0)
    return iter(lambda: stream.read(_CHUNK) + stream.readline(), b"")


def _unstamped(raw: bytes) -> tuple[bytes, bytes]:
    stamp = _STAMP.match(raw)
    assert stamp, "all of it is optional"
    return stamp[1] or b"", raw[stamp.end() :]


def _seconds(stamp: bytes) -> float:
    with suppress(ValueError):
        return datetime.fromisoformat(f"{stamp.decode()}Z").timestamp()
    return 0


def _short(line: str) -> str:
    return digest_of(line.encode(errors="replace"))[:12]
