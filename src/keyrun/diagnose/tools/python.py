"""pytest, unittest and tracebacks."""

import re

from keyrun.diagnose.findings import TestStatus
from keyrun.diagnose.sightings import MAX_ERRORS, Certainty, Error, Reader, Scope, Sightings

_SECTION = re.compile(r"={3,} (.+?) ={3,}$")
_TITLE = re.compile(r"_+ (?!_ )(.+?) _+$")
_NODE = r"([^\s:]+\.\w+)(?:::(\S[^\[]*?(?:\[.*?\])?))?"
_VERBOSE = re.compile(rf"{_NODE}(?: <- \S+)? (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b")
_STATUS_FIRST = re.compile(rf"(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(PASSED|FAILED|ERROR) {_NODE}(?: - (.*))?$")
_SUBTEST = re.compile(r"^SUBFAILED[\[(].*?[\])] (?=[^\s:]+::)")
_BESIDES_TESTS = ("INTERNALERROR> Traceback", "FAIL Required test coverage", "ERROR: Coverage failure")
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
        self._width = 0
        self._titled: dict[tuple[bool, str], list[Error]] = {}
        self._named: list[tuple[str, Scope, str]] = []
        """The failures in the progress lines, as -r can leave them out of the summary."""
        self._is_captured = self._was_stated = self._is_in_inner_session = False

    def finish(self) -> None:
        self.seen.stopped_early |= self._section == "test session starts"

    def read(self, number: int, line: str) -> bool:
        totals = _TOTALS.match(line) if " in " in line else None
        section = _SECTION.match(line)
        if self._is_printed_by_a_test(line, section, totals):
            self._read_report(number, line)
        elif totals:
            self.seen.count_failures(number, _failures(totals))
            for status, scope, name in self._named:
                self._claim_report(status, scope, name)
            self._section, self.error, self._is_captured, self._titled, self._named = "", None, False, {}, []
        elif section:
            self.seen.stopped_early |= section[1] == self._section == "test session starts"
            self._section, self._width, self.error, self._is_captured = section[1], len(line), None, False
        elif line.startswith("!!!"):
            self.seen.stopped_early = True
        elif line.startswith(_BESIDES_TESTS):
            self.seen.error(number, line).end = number + 40
        elif self._section == "PASSES":
            pass
        elif self._section in ("FAILURES", "ERRORS"):
            self._read_report(number, line)
        elif line.startswith("ImportError while loading conftest"):
            self._section, self.error = "ERRORS", self.seen.error(number, line)
        else:
            return self._read_result(number, line) or self._section == "warnings summary"
        return True

    def _is_printed_by_a_test(self, line: str, section: re.Match[str] | None, totals: re.Match[str] | None) -> bool:
        if self._is_in_inner_session:
            self._is_in_inner_session = not totals
            return True
        if self._is_captured and section:
            self._is_in_inner_session = section[1] == "test session starts"
            return self._is_in_inner_session or (len(line) < self._width and "test summary" not in line)
        return bool(totals and self.error and (line.startswith(" ") or (self._is_captured and not _failures(totals))))

    def _read_report(self, number: int, line: str) -> None:
        if not self._is_in_inner_session and (title := _TITLE.match(line)):
            self.error = self.seen.error(number, title[1])
            name = re.sub(r"^ERROR (?:at \w+ of|collecting) |^\[doctest\] ", "", title[1])
            name = re.sub(r"^([\w.]+) [\[(].*", r"\1", name)  # a subtest
            if not self.seen.is_cut:
                self._titled.setdefault((self._section == "ERRORS", name), []).append(self.error)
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
        if found := _STATUS_FIRST.match(_SUBTEST.sub("FAILED ", line) if line.startswith("SUB") else line):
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
        if status not in ("FAILED", "ERROR"):
            return True
        if self._section != "short test summary info":
            self._named += [(status, scope, name)][: MAX_ERRORS - len(self._named)]
        elif not self._claim_report(status, scope, name):
            self.seen.failure(number, message or line, scope, name).add_place(path, None)
        return True

    def _claim_report(self, status: str, scope: Scope, name: str) -> bool:
        function, bracket, parameters = name.partition("[")
        title = function.replace("::", ".") + bracket + parameters or scope.name
        if not (reports := self._titled.get((status == "ERROR", title))):
            return False
        error = reports.pop(0)
        error.scope, error.test = scope, name
        return True


def _failures(totals: re.Match[str]) -> int:
    return sum(map(int, re.findall(r"\b(\d+) (?:failed|error)", totals[1])))


class Tracebacks(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._is_unittest = self._in_frames = False

    def read(self, number: int, line: str) -> bool:
        if test := _UNITTEST.match(line):
            scope = Scope("unittest", test[3].removesuffix(f".{test[2]}"))
            self.error, self._is_unittest = self.seen.failure(number, line, scope, test[2]), True
        elif totals := _UNITTEST_TOTALS.match(line):
            self.seen.count_failures(number, sum(int(count or 0) for count in totals.groups()))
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
