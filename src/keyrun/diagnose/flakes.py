"""Flakes: failures that the same key has also passed."""

from collections import Counter
from collections.abc import Sequence

from keyrun.diagnose.findings import Findings

WHOLE_TASK = ""
"""Stands for the task itself among its tests."""


def flakes(tries: Sequence[Findings]) -> Counter[str]:
    """By test: how many of these tries of one key it failed by chance."""
    failures: Counter[str] = Counter()
    by_runner: Counter[str] = Counter()
    passes: set[str] = set()
    for each in tries:
        failures.update(() if each.passed else [WHOLE_TASK, *each.failing])
        by_runner.update(test.test_id for test in each.tests if test.status == "flaky")
        passes.update(test.test_id for test in each.tests if test.status in ("passed", "flaky"))
    # Many runners name only the tests that fail.
    whole = [each for each in tries if each.passed or each.only_tests_failed]
    passes.update(
        name for name in failures if any(each.passed or (name and name not in each.failing) for each in whole)
    )
    return by_runner + Counter({name: count for name, count in failures.items() if name in passes})
