"""Test history: adding an execution to it, and `keyrun tests list`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.diagnose.findings import Findings, decode
from keyrun.diagnose.flakes import WHOLE_TASK, flakes
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.results import Execution
from keyrun.store.blobs import BadBlob
from keyrun.store.tests import TestRun

Order = Literal["name", "score", "failures", "duration"]


class ListedTest(NamedTuple):
    test_id: str
    task: str
    runs: int
    failures: int
    flakes: int
    flaky_score: float
    duration_s: float | None
    quarantined: bool


@dataclass(frozen=True)
class Tests:
    tests: list[ListedTest]


def list_tests(session: Session, *, flaky: bool, order: Order, limit: int | None, rev: str = "HEAD") -> Tests:
    """`rev` gives the quarantine where there is no working tree."""
    quarantine = Project.open(session, None if session.repository.worktree else rev).quarantine
    tests = [
        ListedTest(
            r.test_id, r.task, r.runs, r.failures, r.flakes, r.flaky_score, r.duration_s, r.test_id in quarantine
        )
        for r in session.store.tests.of_tests(session.clone)
        if r.flakes or not flaky
    ]

    def rank(test: ListedTest) -> tuple[float, str, str]:
        by = {"name": 0, "score": test.flaky_score, "failures": test.failures, "duration": test.duration_s or 0}
        return -by[order], test.test_id, test.task

    return Tests(sorted(tests, key=rank)[:limit])


def add_to_history(session: Session, task: str, execution: Execution, *, is_comparable: bool) -> None:
    """Before the execution is recorded. An open task's is not comparable: its key does not say what it met."""
    if execution.verdict not in ("passed", "flaky", "code"):
        return
    history, tries = session.store.tests, _tries(session, execution)
    for each in tries:
        runs = [TestRun(t.test_id, t.status != "passed", t.duration_s) for t in each.tests if t.status != "skipped"]
        if (each.passed or each.only_tests_failed) and all(
            run.failed for run in runs
        ):  # its runner names only failures
            listed = {test.test_id for test in each.tests}
            runs += [TestRun(n, False, None) for n in history.ever_failed_in(session.clone, task) if n not in listed]
        history.add_runs(session.clone, task, [TestRun(WHOLE_TASK, not each.passed, execution.duration_s), *runs])
    others = session.store.results.verdicts_beside(execution) if is_comparable else []
    if any(each.verdict != "passed" for each in (execution, *others)):
        earlier = [each for other in others for each in _tries(session, other)]
        history.add_flakes(session.clone, task, flakes([*earlier, *tries]) - flakes(earlier))


def _tries(session: Session, execution: Execution) -> list[Findings]:
    with suppress(BadBlob):
        if execution.findings:
            return decode(session.store.blobs.read(execution.findings))
    return [Findings(passed=execution.outputs is not None)]
