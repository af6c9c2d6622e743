"""rustc, and cargo's test runner."""

import re

from keyrun.diagnose.findings import TestStatus
from keyrun.diagnose.sightings import Error, Reader, Scope, Sightings

_RUNNING = re.compile(r" +(?:Running (unittests )?(\S+) \(\S*?([^/]+)-[0-9a-f]{16}\)|Doc-tests (\S+))")
_RESULT = re.compile(r"test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (ok|FAILED|ignored)")
_TERSE = re.compile(r"(.+) --- FAILED$")
_TITLE = re.compile(r"---- (.+) stdout ----$")
_PANIC = re.compile(r"thread '(.*?)'(?: \(\d+\))? panicked at (?:'(.*)', )?([^\s:]+):(\d+):\d+")
_TOTALS = re.compile(r"test result: \w+\. \d+ passed; (\d+) failed")
_DIAGNOSTIC = re.compile(r"error(\[E\d+\])?: (.+)")
_PLACE = re.compile(r" *(?:-->|at) ([^\s:]+):(\d+):\d+")
_AFTERWARDS = ("could not compile", "aborting due to", "test failed, to rerun", "doctest failed, to rerun")
_STATUSES: dict[str, TestStatus] = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}


class Cargo(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._scope = Scope("cargo")
        self._unplaced: Error | None = None
        """Many tools write "error: ". It is rustc's if a place follows."""
        self._awaits_message = self._has_stated = self._is_testing = False

    def read(self, number: int, line: str) -> bool:
        unplaced, self._unplaced = self._unplaced, None
        if running := _RUNNING.match(line):
            is_unit, path, crate, documented = running.groups()
            self._scope, self.error = (
                Scope("cargo", f"{documented}/doc" if documented else crate if is_unit else path),
                None,
            )
        elif result := _RESULT.match(line) or _TERSE.match(line):
            self._is_testing = True
            self.seen.test(self._scope, _name(result[1]), _STATUSES[result[2]] if result.lastindex == 2 else "failed")
        elif title := _TITLE.match(line):
            self.error = self.seen.failure(number, f"{title[1]} failed", self._scope, _name(title[1]))
            self._has_stated = False
        elif totals := _TOTALS.match(line):
            self.seen.count_failures(int(totals[1]))
            self.error, self._is_testing = None, False
        elif line == "failures:":
            self.error, self._is_testing = None, True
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

    def _read_panic(self, number: int, line: str, panic: re.Match[str]) -> None:
        if not (self.error and self.error.test):
            if self._is_testing:  # with --nocapture, as a test that should panic does too
                self.error = Error(number, number, number, line)
                return
            self.error, self._has_stated = self.seen.error(number, line), False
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
        if re.match(r"\d+ targets? failed", message):  # only --no-fail-fast says this
            self.seen.stopped_early = False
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
