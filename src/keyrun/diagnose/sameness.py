"""Whether a failure was there before. In doubt it is new."""

from collections import Counter
from collections.abc import Sequence

from keyrun.diagnose.findings import Findings, TestResult


def together(shards: Sequence[Findings]) -> Findings:
    tests = tuple(test for shard in shards for test in shard.failing.values())
    return Findings(False, tests, signs=tuple(sign for shard in shards for sign in shard.signs))


def tests_failing_alike(now: Findings, before: Findings) -> set[str]:
    """A test that now fails for another reason has been broken further."""
    earlier = before.failing
    return {name for name, test in now.failing.items() if name in earlier and _why(test) == _why(earlier[name])}


def is_nothing_new(now: Findings, before: Findings) -> bool:
    if now.is_cut or (now.failing and now.failing.keys() != tests_failing_alike(now, before)):
        return False
    return bool(now.failing or now.signs) and not Counter(now.signs) - Counter(before.signs)


def _why(test: TestResult) -> str | None:
    return test.problem and test.problem.message
