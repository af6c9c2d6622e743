"""pytest, unittest and tracebacks."""

import re

from keyrun.diagnose.findings import TestStatus
from keyrun.diagnose.sightings import Certainty, Error, Reader, Scope, Sightings

_SECTION = re.compile(r"={3,} (.+?) ={3,}$")
_TITLE = re.compile(r"_+ (?!_ )(.+?) _+$")
_NODE = r"([^\s:]+\.\w+)(?:::(\S[^\[]*?(?:\[.*?\])?))?"
_VERBOSE = re.compile(rf"{_NODE}(?: <- \S+)? (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b")
_STATUS_FIRST = re.compile(rf"(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(PASSED|FAILED|ERROR) {_NODE}(?: - (.*))?$")
_PROGRESS = re.compile(r"(?:(\S+\.py) )?([.sxXFER]+)(?: +\[ *\d+%\])?$")
_TOTALS = re.compile(r"=* ?((?:\d+ [a-z ]+, )*\d+ [a-z ]+) in [\d.]+s")
_PLACE = re.compile(r"([^\s:]+\.\w+):(\d+)(?::|$)")
_FRAME = re.compile(r'[E|\s]*File "([^"]+)", line (\d+)')
_EXCEPTION = re.compile(r"[\w.]+(?:Error|Exception|Exit|Interrupt)\b")
_UNITTEST = re.compile(r"(FAIL|ERROR): (\w+) \(([\w.]+)\)")
_UNITTEST_TOTALS = re.compile(r"FAILED \((?:failures=(\d+))?(?:, )?(?:errors=(\d+))?")
_STATUSES: dict[str, TestStatus] = {"FAILED": "failed", "ERROR": "failed", "PASSED": "passed", "XPASS": "passed"}


class Pytest(Reader):
    """Its reports are titled without the file, so each gets its test from the summary or the progress lines."""

    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._section = ""
        self._titled: dict[str, list[Error]] = {}
        self._is_captured = self._was_stated = False

    def read(self, number: int, line: str) -> bool:
        if " in " in line and not self._is_nested(line) and (totals := _TOTALS.match(line)):
            self.seen.count_failures(sum(map(int, re.findall(r"(\d+) (?:failed|error)", totals[1]))))
            self._section, self.error = "", None
        elif section := _SECTION.match(line):
            self._section, self.error = section[1], None
        elif line.startswith("!!!"):
            self.seen.stopped_early = True
        elif self._section in ("FAILURES", "ERRORS"):
            self._read_report(number, line)
        elif line.startswith("ImportError while loading conftest"):
            self._section, self.error = "ERRORS", self.seen.error(number, line)
        else:
            return self._read_result(number, line) or self._section == "warnings summary"
        return True

    def _is_nested(self, line: str) -> bool:
        return self.error is not None and line.startswith(("E ", " "))

    def _read_report(self, number: int, line: str) -> None:
        if title := _TITLE.match(line):
            self.error = self.seen.error(number, title[1])
            name = re.sub(r"^ERROR (?:at \w+ of|collecting) |^\[doctest\] ", "", title[1])
            if not self.seen.is_cut:
                self._titled.setdefault(name, []).append(self.error)
            self._is_captured = self._was_stated = False
            return
        if self.error is None:
            if place := _PLACE.match(line):  # --tb=line
                self.seen.error(number, line[place.end() :]).add_place(*place.groups())
            return
        self.error.end = number
        self._is_captured |= line.startswith("-----") and " Captured " in line
        if self._is_captured:
            return
        if place := _PLACE.match(line) or _FRAME.match(line):
            self.error.add_place(*place.groups(), first=True)
        elif line.startswith("E ") and (not self._was_stated or self._ends_a_syntax_error(line)):
            self.error.state(number, line[1:].strip())
            self._was_stated = True
        elif _EXCEPTION.match(line) and not self._was_stated:  # --tb=native
            self.error.state(number, line)

    def _ends_a_syntax_error(self, line: str) -> bool:
        return line[1:].lstrip().startswith(("SyntaxError", "IndentationError", "TabError"))

    def _read_result(self, number: int, line: str) -> bool:
        if found := _STATUS_FIRST.match(line):
            status, path, name, message = found.groups()
        elif "::" in line and (found := _VERBOSE.match(line)):
            (path, name, status), message = found.groups(), None
        else:
            if (found := _PROGRESS.match(line)) and found[1] and "F" in found[2]:
                self.seen.announce(found[1])
            return bool(found)
        if not (name or path.endswith(".py")):
            return False
        scope, name = Scope("pytest", path), name or ""
        self.seen.test(scope, name, _STATUSES.get(status, "skipped"))
        if self._section == "short test summary info" and status != "PASSED":
            function, bracket, parameters = name.partition("[")
            if reports := self._titled.get(function.replace("::", ".") + bracket + parameters or path):
                error = reports.pop(0)
                error.scope, error.test = scope, name
            else:
                self.seen.failure(number, message or line, scope, name).add_place(path, None)
        return True


class Tracebacks(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._is_unittest = self._in_frames = False

    def read(self, number: int, line: str) -> bool:
        if test := _UNITTEST.match(line):
            scope = Scope("unittest", test[3].removesuffix(f".{test[2]}"))
            self.error, self._is_unittest = self.seen.failure(number, line, scope, test[2]), True
        elif totals := _UNITTEST_TOTALS.match(line):
            self.seen.count_failures(sum(int(count or 0) for count in totals.groups()))
        elif (frame := _FRAME.match(line)) or line.startswith("Traceback (most recent call last)"):
            self.error = self.error or self.seen.error(number, line, Certainty.PLACED)
            self._in_frames = True
            if frame:
                self.error.add_place(*frame.groups(), first=True)
        elif self.error is None:
            return line.endswith((" ... ok", " ... FAIL", " ... ERROR"))
        elif self._in_frames and line[:1].strip():
            self.error.state(number, line)
            self._in_frames = False
            self.error = self.error if self._is_unittest else None
        elif line.startswith(("=====", "Ran ")):
            self.error, self._is_unittest = None, False
        else:
            self.error.end = number
        return True
