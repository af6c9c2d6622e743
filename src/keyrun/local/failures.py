"""`keyrun failures`: what failed in a run, and whose fault it is. The same failure gives the same bytes."""

import math
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from keyrun.diagnose import stable
from keyrun.diagnose.excerpt import Log, excerpt
from keyrun.diagnose.findings import Findings, Problem, TestResult
from keyrun.local.evidence import tries_of
from keyrun.local.history import execution_of, find_run, find_task
from keyrun.local.logs import UNTRUSTED
from keyrun.local.session import Session
from keyrun.model.results import Blame, FailureKind, Status, TaskRun, Verdict
from keyrun.store.blobs import BadBlob
from keyrun.store.history import RunRecord

MAX_TESTS_LISTED = 100
BLAMED: tuple[Verdict, ...] = ("code", "machine", "pre_existing", "flaky")
"""The verdicts that have a failure to show, the most pressing first."""

_TOLD_BY_THE_HOST = ("TIMEOUT", "OUT_OF_MEMORY", "MISSING_OUTPUT", "MACHINE")


class FailingTest(NamedTuple):
    test_id: str
    flaky_score: float
    pre_existing: bool
    quarantined: bool
    path: str | None
    line: int | None
    message: str | None


class ShownExcerpt(NamedTuple):
    text: str
    token_count: int
    log_range: str | None
    """None where the log is another execution's."""


class Repro(NamedTuple):
    command: str


class Fix(NamedTuple):
    line_to_add: str
    hint: str


@dataclass(frozen=True)
class Failure:
    task: str
    status: Status
    verdict: Verdict
    failure_kind: FailureKind | None
    message: str | None
    first_error: Problem | None
    failing_tests: list[FailingTest]
    failing_test_count: int
    excerpt: ShownExcerpt
    undeclared_inputs: list[str]
    fix: Fix | None
    repro: Repro
    notes: list[str]
    untrusted: str = UNTRUSTED


@dataclass(frozen=True)
class Failures:
    failures: list[Failure]
    """With the verdict `code` or `machine`."""
    pre_existing: list[Failure]
    flaky: list[Failure]


@dataclass(frozen=True)
class FailedLog(Failure):
    """With the fields of a page of the log."""

    text: str = ""
    lines: str | None = None
    truncated: bool = False


def failures(session: Session, run_id: str | None) -> Failures:
    run = find_run(session, run_id)
    if run.status not in ("PASSED", "FAILED"):
        session.observer.warning(f"run {run.id} is {run.status.lower()}, so not every task has been judged")
    found = Failures([], [], [])
    lists = {
        "code": found.failures,
        "machine": found.failures,
        "pre_existing": found.pre_existing,
        "flaky": found.flaky,
    }
    for task in session.store.history.with_verdicts(run, BLAMED):
        lists[task.verdict].append(failure_of(session, run, task))
    found.failures.sort(key=lambda failure: failure.verdict == "machine")
    return found


def failed_log(session: Session, name: str, run_id: str | None) -> FailedLog:
    failure = failure_of(session, *find_task(session, name, run_id))
    return FailedLog(**vars(failure), text=failure.excerpt.text, lines=failure.excerpt.log_range)


def failure_of(session: Session, run: RunRecord, task: TaskRun) -> Failure:
    store, execution = session.store, execution_of(session, task)
    own = tries = tries_of(session, execution)
    if execution and task.verdict == "flaky" and all(each.passed for each in tries):
        others = [other for other in store.results.verdicts_beside(execution) if other.verdict != "passed"]
        tries = [*(tries_of(session, others[0]) if others else ()), *tries]
    shown = next((each for each in reversed(tries) if not each.passed), Findings(True))
    if task.status == "FAILED":
        tests = [test for test in shown.tests if test.status == "failed"]
    else:
        wobbly = (
            test
            for each in tries
            for test in each.tests
            if test.status in (("flaky",) if each.passed else ("flaky", "failed"))
        )
        tests = sorted({test.test_id: test for test in wobbly}.values())
    blame = store.history.blame(run, task.task)
    log_is_own = shown in own
    if execution and log_is_own and task.verdict == "code":
        shown = _past_the_excused(shown, blame, partial(store.blobs.chunks, execution.log))
    message = stable.stable(task.message) if task.message and task.verdict == "machine" else task.message
    first = shown.first_error or next((test.problem for test in tests if test.problem), None)
    if message and (
        task.failure_kind in _TOLD_BY_THE_HOST
        or first is None
        or (execution and execution.exit_code == 0 and task.status == "FAILED")
    ):
        first = Problem(None, None, message)
    text, start, end = shown.excerpt or ("", 1, 0)
    scores = {r.test_id: r.flaky_score for r in store.tests.of_tests(session.clone, task.task)} if tests else {}
    listed = [_listed(test, scores.get(test.test_id, 0.0), blame) for test in tests]
    listed.sort(key=lambda test: test.pre_existing or test.quarantined)
    notes = [note for each in (shown, *tries[-1:]) for note in each.notes]
    notes += ["its log has been evicted"] if task.execution and not own else []
    return Failure(
        task=task.task,
        status=task.status,
        verdict=task.verdict,
        failure_kind=task.failure_kind,
        message=message,
        first_error=first,
        failing_tests=listed[:MAX_TESTS_LISTED],
        failing_test_count=len(listed),
        excerpt=ShownExcerpt(text, stable.count_tokens(text), f"{start}:{end}" if text and log_is_own else None),
        undeclared_inputs=list(blame.undeclared_inputs),
        fix=Fix(blame.line_to_add, blame.hint) if blame.line_to_add else None,
        repro=_repro(session, run, task),
        notes=list(dict.fromkeys(notes)),
    )


def _past_the_excused(found: Findings, blame: Blame, log: Log) -> Findings:
    """The first error to read is the first that has to be mended."""
    excused = {*blame.pre_existing, *blame.quarantined}
    if not any(test.problem == found.first_error for name, test in found.failing.items() if name in excused):
        return found
    new = [test for name, test in found.failing.items() if name not in excused and test.problem]
    if test := min(new, key=lambda test: test.span or (math.inf,), default=None):
        found = found._replace(first_error=test.problem)
        with suppress(BadBlob):
            return found._replace(excerpt=excerpt(log, 1, test.span.end, [test.span])) if test.span else found
    return found


def _listed(test: TestResult, score: float, blame: Blame) -> FailingTest:
    flags = test.test_id in blame.pre_existing, test.test_id in blame.quarantined
    return FailingTest(test.test_id, score, *flags, *(test.problem or (None, None, None)))


def _repro(session: Session, run: RunRecord, task: TaskRun) -> Repro:
    # Inside a word, # means nothing to a shell.
    name = task.task if re.fullmatch(r"[\w@%+=:,./#-]+", task.task, re.ASCII) else shlex.quote(task.task)
    if task.execution is None:
        return Repro(f"keyrun run {name}")
    latest = session.store.history.latest_run_of(session.checkout, task.task)
    there = latest and session.store.history.task(latest, task.task)
    is_latest = there is not None and there.key == task.key
    return Repro(f"keyrun repro {name}" + ("" if is_latest else f" --run {run.id}"))
