"""Maven's Surefire, Gradle, and the Kotlin compiler. javac writes as the C compilers do."""

import re

from keyrun.diagnose.sightings import Certainty, Reader, Scope, Sightings

_MAVEN_COMPILER = re.compile(r"\[ERROR\] (\S+\.\w+):(?:\[| \()(\d+), ?\d+[\])] (.+)")
_KOTLIN = re.compile(r"e: (\S+\.kts?):(\d+):\d+ (.+)")
_SUREFIRE = re.compile(r"(?:\[ERROR\] )?(\S.*?)(?: --)? +Time elapsed: [\d.,]+ s(?:ec)? +<<< (?:FAILURE|ERROR)!$")
_SUREFIRE_TOTALS = re.compile(r"(?:\[\w+\] )?Tests run: \d+, Failures: (\d+), Errors: (\d+)(.*)")
_MAVEN_OTHER = re.compile(
    r"\[ERROR\] (?:Failed to execute goal (?!\S*:maven-(?:surefire|failsafe|compiler)-)|"
    r".*(?:The forked VM terminated|There was (?:a timeout|an error) in the fork))"
)
_GRADLE_RESULT = re.compile(r"([\w.$]+) > (.+) (PASSED|FAILED|SKIPPED)$")
_GRADLE_TOTALS = re.compile(r"\d+ tests? completed, (\d+) failed")
_FRAME = re.compile(r"\s+at (?:\S+/)?([\w.$]+)\.[^.(]+\(([\w$]+\.\w+):(\d+)\)")
_SHORT_FRAME = re.compile(r" at ([\w$]+\.\w+):(\d+)$")


def frame_place(line: str) -> tuple[str, str] | None:
    """A stack names a file without its folder, which the class's package gives."""
    frame = _FRAME.match(line)
    return ("/".join([*frame[1].split(".")[:-1], frame[2]]), frame[3]) if frame else None


class Jvm(Reader):
    def __init__(self, seen: Sightings) -> None:
        super().__init__(seen)
        self._awaits_message = self._is_repeating = False

    def read(self, number: int, line: str) -> bool:
        if totals := _SUREFIRE_TOTALS.match(line):
            if "Time elapsed" not in totals[3]:
                self.seen.count_failures(number, int(totals[1]) + int(totals[2]))
        elif line.startswith(("[INFO] Results:", "[INFO] BUILD FAILURE", "FAILURE: Build ")) and self._has_errors():
            self._is_repeating, self.error = True, None
        elif line.startswith("[INFO] ") and line.endswith(" SKIPPED"):  # a module after the one that failed
            self.seen.stopped_early = True
        elif self._is_repeating and _MAVEN_OTHER.match(line):
            self.seen.error(number, line)
        elif self._is_repeating and line.startswith("Execution failed for"):
            self.seen.error(number, line, Certainty.WORDED)
        elif self._is_repeating and line.startswith(("[ERROR]", "> ", "BUILD FAILED")):
            pass
        elif found := _MAVEN_COMPILER.match(line) or _KOTLIN.match(line):
            error = self.seen.error(number, found[3])
            error.add_place(found[1], found[2])
            error.end = number + 2
        elif "<<< " in line and (found := _SUREFIRE.match(line)):
            self._begin(number, line, *_surefire_name(found[1]))
        elif found := _GRADLE_RESULT.match(line):
            name = found[2].removesuffix("()")
            if found[3] == "FAILED":
                self._begin(number, line, found[1], name)
            else:
                self.seen.test(Scope("junit", found[1]), name, "passed" if found[3] == "PASSED" else "skipped")
        elif found := _GRADLE_TOTALS.match(line):
            self.seen.count_failures(number, int(found[1]))
            self.seen.stopped_early = True  # unless it had --continue, which it does not say
        else:
            self._is_repeating &= not line.startswith("[INFO] Building ")
            return self._read_detail(number, line) or (line.startswith("> Task ") and self._has_errors())
        return True

    def _has_errors(self) -> bool:
        return bool(next(iter(self.seen.errors.values())))

    def _begin(self, number: int, line: str, owner: str, name: str) -> None:
        self.error, self._awaits_message = self.seen.failure(number, line, Scope("junit", owner), name), True

    def _read_detail(self, number: int, line: str) -> bool:
        if self.error is None or line.startswith(("[INFO]", "[WARNING]", "[ERROR]", "> Task")):
            self.error = None
            return False
        if self._awaits_message or not self.error.message.rpartition(":")[2].strip():
            if line.strip():
                self.error.state(number, line.strip())
                self._awaits_message = False
        elif not line and self.error.places:
            self.error = None
            return True
        if place := frame_place(line) or ((short := _SHORT_FRAME.search(line)) and (short[1], short[2])):
            # The test's own line says more than that of a helper that asserts.
            is_own = "Assert" in self.error.message or "Failure" in self.error.message
            self.error.add_place(*place, first=is_own and f".{self.error.test}(" in line)
        self.error.end = number
        return True


def _surefire_name(printed: str) -> tuple[str, str]:
    if old := re.fullmatch(r"([^.(]+)\(([\w.$]+)\)", printed):
        return old[2], old[1]
    found = re.match(r"((?:[\w$]+\.)*?[A-Z][\w$]*)\.(.+)", printed)
    return (found[1], found[2]) if found else (printed, "")
