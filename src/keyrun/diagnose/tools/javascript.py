"""jest, vitest, tsc and eslint."""

import re

from keyrun.diagnose.findings import TestStatus
from keyrun.diagnose.sightings import Certainty, Reader, Scope, Sightings

_FILE = r"\S+\.(?:[cm]?[jt]sx?|vue|svelte)"
_FRAME = re.compile(r"\s*(?:at (?:.*? \()?|❯ (?:\S+ )?)((?:file://)?[^\s:()]+):(\d+):\d+\)?$")
_JEST_FILE = re.compile(rf" ?(PASS|FAIL) +(?:\S+ +)?({_FILE})(?: \(.*\))?$")
_JEST_TOTALS = re.compile(r"Tests: +(?:(\d+) failed)?")
_VITEST_TITLE = re.compile(rf" FAIL  +(?:\|?\S+\|? +)?({_FILE})(?: > (.+)| \[ .* \])$")
_VITEST_RESULT = re.compile(rf" ([✓×↓❯]) +(?:\|?\S+\|? +)?({_FILE})(?: > (.+?)| \(\d+ tests?.*\))(?: (\d+)ms)?$")
_VITEST_TOTALS = re.compile(r" +Tests  (?:(\d+) failed)?")
_TSC = re.compile(r"(?:(?:\S+ \w+: )?(\S.*?)(?:\((\d+),\d+\):|:(\d+):\d+ -) )?error (TS\d+: .*)")
_ESLINT = re.compile(r" +(\d+):\d+ +(error|warning) +(.+)")
_STATUSES: dict[str, TestStatus] = {"✓": "passed", "×": "failed", "↓": "skipped"}
_JEST_NOT_TESTS = ("Validation Warning", "Deprecation Warning", "Cannot log after tests")


class _Runner(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._awaits_message = False

    def _check_sum(self, totals: str) -> None:
        """With --bail, the parts do not add up."""
        *parts, total = map(int, re.findall(r"\d+", totals) or ["0"])
        self.seen.stopped_early |= sum(parts) < total

    def _read_detail(self, number: int, line: str) -> bool:
        if self.error is None:
            return False
        self.error.end = number
        if self._awaits_message and line.strip():
            self.error.state(number, line.strip())
            self._awaits_message = False
        elif frame := _FRAME.match(line) or re.fullmatch(r" +(/[^\s:]+):(\d+)", line):
            self.error.add_place(*frame.groups())
        elif re.match(r" +(?:Syntax|Reference|Type)Error: ", line) and self.error.message.startswith(
            "Jest encountered"
        ):
            self.error.state(number, line.strip())
        return True


class Jest(_Runner):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._scope: Scope | None = None
        self._is_repeating = False

    def read(self, number: int, line: str) -> bool:
        if file := _JEST_FILE.match(line):
            self._scope, self.error = Scope("jest", file[2]), None
        elif self._scope is None:
            return False
        elif line == "Summary of all failing tests":
            self._is_repeating, self.error = True, None
        elif line.startswith("Test Suites: "):
            self.error = None
            self._check_sum(re.sub(r"\d+ of ", "", line))
        elif line.startswith("Jest: ") and "threshold" in line:
            self.seen.error(number, line)
            self.error = None
        elif totals := _JEST_TOTALS.match(line):
            self.seen.count_failures(number, int(totals[1] or 0))
            self._scope, self._is_repeating = None, False
        elif line.startswith("  ● ") and not self._is_repeating:
            title, self.error = line[4:], None
            if title == "Test suite failed to run":
                self.error = self.seen.error(number, f"{self._scope.name}: {title}")
                self.error.scope = self._scope
            elif title != "Console" and not title.startswith(_JEST_NOT_TESTS):
                self.error = self.seen.failure(number, title, self._scope, title.replace(" › ", " > "))
            self._awaits_message = True
        elif line[:1].strip():
            self.error = None
            return self._is_repeating
        else:
            self._read_detail(number, line)
        return True


class Vitest(_Runner):
    def read(self, number: int, line: str) -> bool:
        if title := _VITEST_TITLE.match(line):
            scope = Scope("vitest", title[1])
            if self._awaits_message and title[2]:  # tests with one error are listed together
                self.seen.test(scope, title[2], "failed")
            else:
                self.error = (
                    self.seen.failure(number, line, scope, title[2]) if title[2] else self.seen.error(number, line)
                )
                self.error.scope, self._awaits_message = scope, True
        elif line.startswith("⎯"):
            is_unhandled = re.search(r" (?:Unhandled (?:Rejection|Error)|Uncaught Exception|Startup Error) ", line)
            self.error, self._awaits_message = (
                self.seen.error(number, line) if is_unhandled else None,
                bool(is_unhandled),
            )
        elif line.startswith(" Test Files "):
            self.error = None
            self._check_sum(line)
        elif totals := _VITEST_TOTALS.match(line):
            self.seen.count_failures(number, int(totals[1] or 0))
            self._check_sum(line)
        elif self.error is None and (result := _VITEST_RESULT.match(line)):
            if result[3] and result[1] in _STATUSES:
                took = int(result[4][:9]) / 1000 if result[4] else None
                self.seen.test(Scope("vitest", result[2]), result[3], _STATUSES[result[1]], took)
            elif result[1] == "❯":
                self.seen.announce(result[2])
        else:
            return self._read_detail(number, line) or line.lstrip().startswith(("× ", "✓ ", "→ "))
        return True


class Checkers(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._file = (0, "")

    def read(self, number: int, line: str) -> bool:
        if "error TS" in line and (found := _TSC.match(line)):
            error = self.seen.error(number, found[4])
            error.end = number + 4
            if found[1]:
                error.add_place(found[1], found[2] or found[3])
        elif found := _ESLINT.match(line):
            # Warnings fail it only with --max-warnings.
            certainty = Certainty.REPORTED if found[2] == "error" else Certainty.WORDED
            error = self.seen.error(number, re.sub(r"  +", "  ", found[3]), certainty)
            error.start = self._file[0]
            error.add_place(self._file[1], found[1])
        else:
            if line.startswith("/"):
                self._file = number, line
            return line.startswith("✖ ") and " problem" in line
        return True
