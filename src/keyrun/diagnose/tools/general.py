"""gcc, clang, javac and linkers; and for any other tool, lines that read like errors."""

import re

from keyrun.diagnose.sightings import Certainty, Error, Reader
from keyrun.diagnose.tools.jvm import frame_place

_PLACED = re.compile(r"\s*+(?:\w[\w ]*: )?([^\s:./]*+[./][^\s:]*+|[Mm]akefile):(?: line )?(\d+)(?::\d+)?:? +(\S.*)")
_COMPILER = re.compile(r"(?:fatal )?error\b|\*\*\* (?!\[)")
_HARMLESS = re.compile(r"(?i)(?:\w*warning|note|info|hint|remark|debug|required (?:from|by)|in \S+$|skip)")
_LINKER = re.compile(
    r"undefined reference to|undefined symbol|multiple definition of|(?:ld|lld): (?:error: )?cannot find"
)
_LEAD_IN = re.compile(
    r"In file included from|\s+from \S+:\d+[,:]$|\S+: In (?:\w+ )*(?:function|constructor|instantiation)"
)
_QUOTED = re.compile(r" +\d* \| ")
_CARET = re.compile(r"[ ~]*+\^[ ~]*+$")
_USED_AT = re.compile(r"note: in (?:instantiation|expansion) of ")
_FOLLOWING_PLACE = re.compile(r'\s*(?:-->|at|File) (?:.*? \()?"?([^\s:()"]+\.\w+)(?::|", line )(\d+)')
_ANY_PLACE = re.compile(r"((?<![\w./-])[\w./-]+\.[A-Za-z]\w{0,6}|Makefile)(?::|, line |: line | line |\()(\d+)")
_SUSPECT = re.compile(
    r"err|fail|fatal|panic|exception|not ok|not found|no such|denied|fault|abort|cannot|can't|could not|unable|"
    r"assert|expect|mismatch|differ|invalid|missing|wrong|broken|✗|✖|✘|^\s+\d+\) "
)
_FINE = re.compile(
    r"(?i)^\W*(?:ok|pass(?:ed)?|✓|✔|compiling|checking|downloading|\w*warn(?:ing)?|info|debug|note)\b|^\s*[✓✔]|"
    r"\b(?:0|no|without) (?:errors?|fail\w*)\b(?!.*\b[1-9]\d* (?:err|fail))|\b(?:ok|passed)\W*$|\bwarning:|"
    r"^keyrun: (?!refused)|^npm warn\b|\bretrying\b|"
    r"\[(?:info|debug|warn(?:ing)?)\]"
)
_WORDED = re.compile(
    r"(?i:^\W*(?:\w+ )?(?:error|fatal|panic|fail(?:ed|ure)?)\b(?![./_-]\w)|\b(?:error|fatal)(?:\[\w+\])?:)|"
    r"^\s*not ok\b|"
    r"\b(?:ERROR|FATAL|CRITICAL|FAIL(?:ED|URE)?)\b|\b\w*(?:Error|Exception)(?: \[\w+\])?:|^Exception in thread|"
    r"command not found|No such file or directory|Permission denied|Segmentation fault|"
    r"Assertion .* failed|unbound variable"
)
_STYLE = re.compile(r"\[warn\] Code style issues|[Ww]ould reformat|Diff in \S|\s+\^-*\^? SC\d+")
"""Prettier, black, ruff, rustfmt and shellcheck fail without a word of alarm."""
_AFTERMATH = re.compile(
    r"^(?:g?make(?:\[\d+\])?: \*\*\* \[|npm (?:error|ERR!)|\W*ELIFECYCLE|collect2: |ninja: build stopped|"
    r"FAILED: \S+\.o\b|"
    r"error Command failed|\d+ (?:errors?|warnings?)\b|Found \d+ errors?|\[ERROR\] (?:COMPILATION ERROR|$))"
)
_NPM_ITSELF = re.compile(r"npm (?:error|ERR!) (?:ERESOLVE|404|notarget|Missing script:|`npm ci` can only) ")
_VAGUE = re.compile(
    r"(?i)(?<![\w/.-])(?:errors?|fail(?:s|ed|ing|ure)?|fatal|abort(?:ed|ing)?|cannot|can't|could not|"
    r"unable to|not found|denied|"
    r"(?:un)?expected|mismatch|differs?|invalid|missing|wrong|broken)(?![\w/-]|\.\w)|[✗✖✘]"
)


class Compilers(Reader):
    _lead_in: int | None = None
    _required_at: re.Match[str] | None = None
    """Where the code uses the library's template that the error is in."""
    _interrupted: Error | None = None
    """javac and older clangs quote a source line bare: only the caret under it shows that the error goes on."""

    def read(self, number: int, line: str) -> bool:
        lead_in, self._lead_in = self._lead_in, None
        interrupted, self._interrupted = self._interrupted, None
        placed = _PLACED.match(line) if ":" in line else None
        if (placed and _COMPILER.match(placed[3])) or _LINKER.search(line):
            self.error = self.seen.error(number, placed[3] if placed else line)
            self.error.start = lead_in or number
            for place in filter(None, (placed, self._required_at if lead_in else None)):
                self.error.add_place(place[1], place[2])
        elif _LEAD_IN.match(line) or (
            lead_in and ((placed and placed[3].startswith("required ")) or _QUOTED.match(line))
        ):
            self._required_at = placed or (self._required_at if lead_in else None)
            self._lead_in, self.error = lead_in or number, None
        elif self.error and (line.startswith((" ", "\t")) or (placed and placed[3].startswith("note"))):
            self.error.end = number
            if placed and _USED_AT.match(placed[3]):
                self.error.add_place(placed[1], placed[2])
        elif interrupted and _CARET.match(line):
            self.error = interrupted
            self.error.end = number
        else:
            self._interrupted, self.error = self.error, None
            return _QUOTED.match(line) is not None
        return True


class AnyTool(Reader):
    _previous = (0, "")

    def read(self, number: int, line: str) -> bool:
        previous, self._previous = self._previous, (number, line)
        frame = (found.groups() if (found := _FOLLOWING_PLACE.match(line)) else None) if line[:1] in " \t" else None
        if self.error and frame and number <= self.error.end + 12:
            self.error.add_place(*(frame_place(line) or frame))
            self.error.end = number
            return True
        self.error = self.error if self.error and number <= self.error.end + 12 else None
        if frame and line.lstrip().startswith("-->") and previous[0] == number - 1 and not _FINE.search(previous[1]):
            self.error = self.seen.error(*previous, Certainty.PLACED)
            self.error.add_place(*frame)
        elif (certainty := _certainty(line)) is not None:
            placed = _PLACED.match(line)
            self.error = self.seen.error(number, placed[3] if placed else line.strip(), certainty)
            self.error.start = max(1, number - 8)
            if place := placed or _ANY_PLACE.search(line):
                self.error.add_place(place[1], place[2])
        return True


def _certainty(line: str) -> Certainty | None:
    if _STYLE.match(line):
        return Certainty.VAGUE
    if _NPM_ITSELF.match(line):
        return Certainty.WORDED
    is_suspect = _SUSPECT.search(line.lower()) is not None
    if not (is_suspect or ":" in line) or _FINE.search(line) or _AFTERMATH.match(line):
        return None
    is_worded = is_suspect and _WORDED.search(line) is not None
    if (placed := _PLACED.match(line)) and re.search(r"[A-Za-z]", placed[1]) and not _HARMLESS.match(placed[3]):
        is_lint = re.match(r"[A-Z]+\d+ ", placed[3]) is not None
        return Certainty.PLACED if is_worded or is_lint else Certainty.WORDED if is_suspect else Certainty.VAGUE
    return Certainty.WORDED if is_worded else Certainty.VAGUE if is_suspect and _VAGUE.search(line) else None
