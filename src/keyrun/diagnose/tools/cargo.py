"""rustc, and cargo's test runner."""

import re

from keyrun.diagnose.findings import TestStatus
from keyrun.diagnose.sightings import MAX_ERRORS, Error, Reader, Scope, Sightings

_RUNNING = re.compile(r" +(?:Running (unittests )?(\S+) \((?:\S*/)?([^/\s]+)-[0-9a-f]{16}\)|Doc-tests (\S+))")
_RESULT = re.compile(r"test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (ok|FAILED|ignored)")
_TERSE = re.compile(r"(.+) --- FAILED$")
_TITLE = re.compile(r"---- (.+) stdout ----$")
_PANIC = re.compile(r"thread '(.*?)'(?: \(\d+\))? panicked at (?:'(.*)', )?([^\s:]+):(\d+):\d+")
_TOTALS = re.compile(r"test result: \w+\. \d+ passed; (\d+) failed")
_DIAGNOSTIC = re.compile(r"error(\[E\d+\])?: (.+)")
_PLACE = re.compile(r" *(?:-->|at) ([^\s:]+):(\d+):\d+")
_AFTERWARDS = ("could not compile", "aborting due to")
_TARGET_FAILED = ("test failed, to rerun", "doctest failed, to rerun")
_STATUSES: dict[str, TestStatus] = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}


class Cargo(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._scope = Scope("cargo")
        self._unplaced: Error | None = None
        """Many tools write "error: ". It is rustc's if a place follows."""
        self._awaits_message = self._has_stated = self._is_testing = self._has_counted = False
        self._list = ""
        self._titled: set[str] = set()
        self._panics: dict[str, Error] = {}
        """With --nocapture they come before the results, also from tests that should panic."""
        self._stops = 0

    def finish(self) -> None:
        self.seen.stopped_early |= self._stops > 0

    def read(self, number: int, line: str) -> bool:
        unplaced, self._unplaced = self._unplaced, None
        if running := _RUNNING.match(line):
            is_unit, path, crate, documented = running.groups()
            self._scope, self.error = (
                Scope("cargo", f"{documented}/doc" if documented else crate if is_unit else path),
                None,
            )
            self._has_counted = False
        elif line.startswith("running ") and re.fullmatch(r"running \d+ tests?", line):
            self._is_testing, self._has_counted, self.error = True, False, None
        elif result := _RESULT.match(line) or _TERSE.match(line):
            self._is_testing = True
            self.seen.test(self._scope, _name(result[1]), _STATUSES[result[2]] if result.lastindex == 2 else "failed")
        elif title := _TITLE.match(line):
            self._read_title(number, title[1])
        elif totals := _TOTALS.match(line):
            self.seen.count_failures(number, int(totals[1]))
            self.error, self._is_testing, self._has_counted = None, False, int(totals[1]) > 0
            self._list, self._titled, self._panics = "", set(), {}
        elif line in ("failures:", "successes:"):
            self.error, self._is_testing, self._list = None, True, line
        elif line.startswith("error: ") and line[7:].startswith(_TARGET_FAILED):
            # Without a count of failures it crashed, or has a harness of its own.
            self.error = None if self._has_counted else self.seen.error(number, line)
            self._stops, self._is_testing, self._has_counted = self._stops + 1, False, False
        elif self._list == "failures:" and self.error is None and line.startswith("    "):
            if (name := line.strip()) not in self._titled:
                self.seen.adopt(self._panics.get(name) or Error(number, number, number, ""), self._scope, _name(name))
        elif panic := _PANIC.match(line):
            self._read_panic(number, line, panic)
        elif self.error and (line or self.error.test):
            self._read_detail(number, line, self.error)
        elif diagnostic := _DIAGNOSTIC.match(line):
            return self._read_diagnostic(number, diagnostic)
        elif unplaced and (place := _PLACE.match(line)):
            self.error = self.seen.error(unplaced.at, unplaced.message)
            self.error.add_place(*place.groups())
        else:
            self.error = None
            return self._is_testing and line.startswith("    ")
        return True

    def _read_title(self, number: int, name: str) -> None:
        self._has_stated = False
        if self._list == "successes:":  # --show-output
            self.error = Error(number, number, number, "", test=name)
            return
        self.error = self.seen.failure(number, f"{name} failed", self._scope, _name(name))
        if not self.seen.is_cut:
            self._titled.add(name)

    def _read_panic(self, number: int, line: str, panic: re.Match[str]) -> None:
        if not (self.error and self.error.test):
            self.error = Error(number, number, number, line) if self._is_testing else self.seen.error(number, line)
            self._has_stated = False
            if len(self._panics) < MAX_ERRORS:
                self._panics[panic[1]] = self.error
        if not self._has_stated:
            self.error.state(number, panic[2] or line)
            self.error.add_place(panic[3], panic[4], first=True)
            self._awaits_message, self._has_stated = not panic[2], True

    def _read_detail(self, number: int, line: str, error: Error) -> None:
        error.end = number
        if self._awaits_message and line:
            error.state(number, line)
            self._awaits_message = False
        elif place := _PLACE.match(line):
            error.add_place(*place.groups())
        elif (
            error.test
            and not self._has_stated
            and (line.startswith(("Error: ", "note: test did not")) or _DIAGNOSTIC.match(line))
        ):
            error.state(number, line)
            self._has_stated = True

    def _read_diagnostic(self, number: int, diagnostic: re.Match[str]) -> bool:
        code, message = diagnostic.groups()
        if targets := re.match(r"(\d+) targets? failed", message):  # only --no-fail-fast says this
            self._stops -= int(targets[1])
        elif message.startswith(_AFTERWARDS):
            self.seen.stopped_early = True
        elif code or message.startswith(("linking with", "failed to run custom build")):
            self.error = self.seen.error(number, diagnostic[0])
        else:
            self._unplaced = Error(number, number, number, diagnostic[0])
            return False
        return True


def _name(printed: str) -> str:
    """An example in the documentation keeps its name when lines are added above it."""
    return re.sub(r" ?\(line \d+\)$", "", printed)
