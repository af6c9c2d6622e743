"""Whether a failure was there before. In doubt it is new."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from keyrun.diagnose.findings import Findings, Span, TestResult
from keyrun.diagnose.flakes import WHOLE_TASK
from keyrun.diagnose.scan import line_text
from keyrun.diagnose.stable import stable
from keyrun.diagnose.tools.go import event_text

_DETAIL = re.compile(r"[E<>] | +\S+\.go:\d+: |\s*(?:[-+] |(?i:left|right|expected|received|actual)[\w ]*:)")
"""What a runner says of a failure, as against the source, frames and output that it quotes."""
_REACH = 1000
"""Where no test failed, lines this near the excerpt count, such as a diff beside a headline."""
_GO_SPEAKER = re.compile(r"=== (?:RUN|CONT|NAME) +(\S+)| *--- FAIL: (\S+)")


def together(shards: Sequence[Findings]) -> Findings:
    tests = tuple(test for shard in shards for test in shard.failing.values())
    return Findings(False, tests, signs=tuple(sign for shard in shards for sign in shard.signs))


def tests_failing_alike(now: Findings, before: Findings) -> set[str]:
    """A test that now fails for another reason has been broken further."""
    earlier = before.failing
    return {name for name, test in now.failing.items() if name in earlier and _why(test) == _why(earlier[name])}


def details(found: Findings, log: Iterable[bytes]) -> dict[str, Counter[str]]:
    """By failing test. Its message is one line, behind which another row of a table or another value may have gone."""
    ahead = sorted(((test.span, name) for name, test in found.failing.items() if test.span), reverse=True)
    if not found.failing and (shown := found.excerpt):
        ahead = [(Span(shown.first - _REACH, shown.first, shown.last + _REACH), WHOLE_TASK)]
    said: dict[str, Counter[str]] = {name: Counter() for _, name in ahead}
    ends: dict[str, int] = {}
    speaker = ""
    for number, raw in enumerate(log, 1):
        while ahead and ahead[-1][0].start <= number:
            span, name = ahead.pop()
            ends[name] = span.end
        if not (ends := ends and {name: end for name, end in ends.items() if end >= number}):
            if not ahead:
                break
            continue
        line = line_text(raw)
        line = event[1] if (event := event_text(line)) else line
        if turn := _GO_SPEAKER.match(line):  # parallel tests take turns
            speaker = turn[1] or turn[2]
        elif _DETAIL.match(line):
            detail = " ".join(re.sub(r"(\.\w+)(?::\d+)+", r"\1", stable(line)).split())
            for name in ends:
                if not name.startswith("go://") or name.endswith(f"#{speaker}"):
                    said[name][detail] += 1
    return said


def is_nothing_new(now: Findings, before: Findings) -> bool:
    if now.is_cut or (now.failing and now.failing.keys() != tests_failing_alike(now, before)):
        return False
    return bool(now.failing or now.signs) and not Counter(now.signs) - Counter(before.signs)


def _why(test: TestResult) -> str | None:
    return test.problem and test.problem.message
