"""go build, go vet and go test, plain or with -json."""

import json
import re

from keyrun.diagnose.findings import TestStatus
from keyrun.diagnose.sightings import Error, Reader, Scope, Sightings
from keyrun.model.text import printable

_RESULT = re.compile(r"(?:\s*|\S.*)--- (PASS|FAIL|SKIP): (\S+) \((\d{1,9}\.\d+)s\)")
"""It follows on the same line whatever a test printed without a newline."""
_RUNNING = re.compile(r"=== (?:RUN|CONT|NAME|PAUSE) +(\S*)")
_PACKAGE = re.compile(r"(ok  |FAIL|\?   )\t(\S+)(.*)")
_SAID = re.compile(r"\s+([^\s:]+\.go):(\d+): ?(.*)")
_COMPILER = re.compile(r"(?:vet: )?([^\s:]+\.(?:go|mod|s)):(\d+)(?::\d+)?: (.+)")
_FRAME = re.compile(r"\s+(?:Error Trace:\s+)?(/\S+\.go):(\d+)")
_STATUSES: dict[str, TestStatus] = {"PASS": "passed", "FAIL": "failed", "SKIP": "skipped"}
_MAX_OPEN = 1000


def event_text(line: str) -> tuple[str, str] | None:
    """For a line of `go test -json`: its package, and what it would have printed."""
    if not line.startswith(('{"Time":', '{"Action":', '{"ImportPath":')):
        return None
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    package, output = (str(event.get(name, "")).encode(errors="replace").decode() for name in ("Package", "Output"))
    return (package, printable(output).rstrip("\n")) if "Action" in event else None


class Go(Reader):
    """Packages' events are mixed with -json, so each has a reader of its own."""

    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._packages: dict[str, _Package] = {}

    def read(self, number: int, line: str) -> bool:
        event = event_text(line)
        name, text = event or ("", line)
        if name not in self._packages:
            if len(self._packages) >= _MAX_OPEN:
                self._packages.pop(next(iter(self._packages))).finish()
            self._packages[name] = _Package(self.seen, name)
        if event and not text:
            return True
        is_ours = self._packages[name].read(number, text)
        self.error = self._packages[name].error
        return is_ours or event is not None

    def finish(self) -> None:
        for package in self._packages.values():
            package.finish()


class _Package(Reader):
    def __init__(self, seen: Sightings, name: str) -> None:
        super().__init__(seen)
        self._name = name
        self._begin()

    def _begin(self) -> None:
        self._scope = Scope("go", self._name)
        self._running: dict[str, Error] = {}
        """With -v, a test speaks before it is known to have failed."""
        self._current = ""
        self._failed: dict[str, Error] = {}
        self._is_panic = self._got_through = False
        self.error = None

    def read(self, number: int, line: str) -> bool:
        if "--- " in line and (result := _RESULT.match(line)):
            self._read_result(number, line, result[2], _STATUSES[result[1]], float(result[3]))
        elif running := _RUNNING.match(line):
            self._current, self.error = running[1], None
            if len(self._running) < _MAX_OPEN:
                self._running.setdefault(running[1], Error(number, number, number, ""))
        elif package := _PACKAGE.match(line):
            self._end_package(number, line, *package.groups())
        elif line.startswith(("panic: ", "fatal error: ")) and not self._is_panic:
            self._read_panic(number, line)
        elif (found := _COMPILER.match(line)) and not self._current and not self._failed:
            self.error = None
            self.seen.error(number, found[3]).add_place(found[1], found[2])
        elif line == "FAIL":
            self._current, self._got_through, self.error = "", True, None
        elif error := self.error or self._running.get(self._current):
            self._read_detail(number, line, error)
        else:
            return line == "PASS"
        return True

    def finish(self) -> None:
        """A test binary that is run by itself, or killed, names no package."""
        if self._keep_failures():
            self.seen.stopped_early = True
        self._begin()

    def _read_result(self, number: int, line: str, name: str, status: TestStatus, took: float) -> None:
        said = self._running.pop(name, None)
        self.error, self._got_through = None, False
        if status != "failed":
            self.seen.test(self._scope, name, status, took)
            return
        error = Error(number, number, number, line.strip())
        if said and said.message:
            error = said
            error.end = number
        error.scope, error.test = self._scope, name
        self.error = error
        if len(self._failed) < _MAX_OPEN:
            self._failed[name] = error
        else:
            self.seen.is_cut = True
        self.seen.announce(name)

    def _read_panic(self, number: int, line: str) -> None:
        self.seen.stopped_early = self._is_panic = True
        if "[recovered" not in line:  # it is not from the test that was just reported
            self.error = None
        if self.error is None and self._current in self._running:
            self._read_result(number, line, self._current, "failed", 0)
        self.error = self.error or self.seen.error(number, line)
        if self.error.places:
            self.seen.error(number, line)
        else:
            self.error.state(number, line)

    def _read_detail(self, number: int, line: str, error: Error) -> None:
        error.end = number
        said = _SAID.match(line)
        if said and not error.places:
            error.state(number, said[3])
            error.add_place(said[1], said[2])
        elif said and (_sounds_wrong(said[3]) or not said[3]) and not _sounds_wrong(error.message):
            # t.Log and t.Error print alike.
            error.state(number, said[3])
            error.add_place(said[1], said[2], first=True)
        elif frame := _FRAME.match(line):
            error.add_place(*frame.groups())
        elif error.places and not error.message and line.strip():
            error.state(number, line.strip().removeprefix("Error:").strip())

    def _end_package(self, number: int, line: str, result: str, name: str, rest: str) -> None:
        self._scope.name = name
        failures = self._keep_failures() if result == "FAIL" else 0
        self.seen.count_failures(number, failures)
        if result == "FAIL" and not (failures and self._got_through):  # as after os.Exit or log.Fatal
            self.seen.stopped_early = True
            if not self._is_panic and "[" not in rest:
                self.seen.error(number, line).start = max(1, number - 20)
        self._begin()

    def _keep_failures(self) -> int:
        # A test that fails only because one of its subtests does is no failure of its own.
        parents = {name.rsplit("/", depth)[0] for name in self._failed for depth in range(1, name.count("/") + 1)[:20]}
        own = {name: error for name, error in self._failed.items() if error.places or name not in parents}
        for test, error in own.items():
            self.seen.adopt(error, self._scope, test)
        return len(own)


def _sounds_wrong(message: str) -> bool:
    return re.search(r"(?i)\b(?:got|want|expect|unexpect|err|fail|should|must|mismatch)", message) is not None
