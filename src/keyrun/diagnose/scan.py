"""Following a log as it is written, in flat memory and in time that grows no faster than the log."""

import re
from collections import deque
from collections.abc import Callable

from keyrun.diagnose.sightings import Reader, Sightings
from keyrun.diagnose.tools.cargo import Cargo
from keyrun.diagnose.tools.general import AnyTool, Compilers
from keyrun.diagnose.tools.go import Go
from keyrun.diagnose.tools.javascript import Checkers, Jest, Vitest
from keyrun.diagnose.tools.jvm import Jvm
from keyrun.diagnose.tools.python import Pytest, Tracebacks
from keyrun.model.text import printable
from keyrun.model.units import KIB, MIB

MAX_LINE = 4 * KIB
"""The rest of a longer line is not read."""
EVERY_LINE_FOR = 4 * MIB
SUSPECT_LINES_FOR = 16 * MIB
"""Past these, lines are read only near a word of alarm, and then only at the end. The task waits for its reader."""

_END_KEPT = 256 * KIB
_PIECE = 8 * KIB
_ALARMS = (b"error", b"fail", b"fatal", b"panic", b"exception", b"traceback", b"not found", b"no such", b"undefined")
_PREFIX_BEGINS = re.compile(r"(\S+ \S+)\$ \S|(\S+:\S+): cache (?:miss|bypass|hit), ")
"""How pnpm -r and turbo begin a script, whose lines they then prefix and mix with others'."""
_PREFIX = re.compile(r"(\S+?(?: \S+?)??):(?: |$)")
_MAX_PREFIXES = 500


def line_text(raw: bytes) -> str:
    """Of a line that a progress bar kept redrawing, its last state."""
    text = raw[:MAX_LINE].decode(errors="replace").rstrip()
    return text if text.isprintable() else printable(text.rpartition("\r")[2]).rstrip()


class _Stream:
    """The lines of one writer."""

    def __init__(self, seen: Sightings) -> None:
        kinds = (Pytest, Go, Cargo, Jest, Vitest, Checkers, Jvm, Tracebacks, Compilers)
        self.readers: list[Reader] = [kind(seen) for kind in kinds]
        self._any_tool = AnyTool(seen)

    def read(self, number: int, line: str) -> None:
        for position, reader in enumerate(self.readers):
            if reader.read(number, line):
                if position:  # the tool that spoke last has the first claim to what follows
                    self.readers.insert(0, self.readers.pop(position))
                return
        self._any_tool.read(number, line)


class Scanner:
    def __init__(self, first_line: int = 1, announce: Callable[[str], None] = lambda _: None) -> None:
        """`announce` is given each failing test as soon as the log names it."""
        self.seen = Sightings(announce)
        self.first_line = first_line
        self.last_line = first_line - 1
        self._plain = _Stream(self.seen)
        self._prefixed: dict[str, _Stream] = {}
        self._partial = b""
        self._bytes_read = 0
        self._unread: deque[tuple[int, bytes]] = deque()
        self._unread_size = 0
        self._was_alarmed = False

    def feed(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            block, self._partial = self._partial + whole + newline, b""
            start = 0
            while start < len(block):
                end = block.find(b"\n", start + _PIECE) + 1 or len(block)
                self._take(block[start:end])
                start = end
        self._partial += rest[: MAX_LINE - len(self._partial)]

    def finish(self) -> Sightings:
        if self._partial:
            self.feed(b"\n")
        while self._unread:
            self._read(*self._unread.popleft())
        for stream in (self._plain, *self._prefixed.values()):
            for reader in stream.readers:
                reader.finish()
        return self.seen

    def _take(self, piece: bytes) -> None:
        first = self.last_line + 1
        self.last_line += piece.count(b"\n")
        if self._bytes_read < EVERY_LINE_FOR:
            self._read(first, piece)
            return
        follows_alarm = self._was_alarmed
        self._was_alarmed = self._bytes_read < SUSPECT_LINES_FOR and any(map(piece.lower().__contains__, _ALARMS))
        if self._was_alarmed or follows_alarm:
            self.seen.is_cut |= len(self._unread) > 1
            for earlier in list(self._unread)[-1:]:
                self._read(*earlier)
            self._unread.clear()
            self._unread_size = 0
            self._read(first, piece)
            return
        self._unread.append((first, piece))
        self._unread_size += len(piece)
        while self._unread_size > _END_KEPT:
            self._unread_size -= len(self._unread.popleft()[1])
            self.seen.is_cut = True

    def _read(self, first: int, piece: bytes) -> None:
        for number, raw in enumerate(piece.split(b"\n")[:-1], first):
            self._bytes_read += max(40, min(len(raw), MAX_LINE))  # an empty line costs time too
            line = line_text(raw)
            if self._prefixed and (prefix := _PREFIX.match(line)) and prefix[1] in self._prefixed:
                self.seen.stopped_early = True  # both leave out the other packages once one has failed
                self._prefixed[prefix[1]].read(number, line[prefix.end() :])
                continue
            if ("$ " in line or ": cache " in line) and (begins := _PREFIX_BEGINS.match(line)):
                self._begin_stream(begins[1] or begins[2])
            self._plain.read(number, line)

    def _begin_stream(self, prefix: str) -> None:
        if len(self._prefixed) < _MAX_PREFIXES:
            self._prefixed[prefix] = _Stream(self.seen)
