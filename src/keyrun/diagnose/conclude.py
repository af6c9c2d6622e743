"""From a scanned log and the reports of one try to its findings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from keyrun.diagnose import stable
from keyrun.diagnose.excerpt import Log, excerpt
from keyrun.diagnose.findings import Findings, Problem, Span, TestResult
from keyrun.diagnose.identity import scope_name, test_id
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sightings import MAX_ERRORS, Certainty, Error, Sightings
from keyrun.diagnose.sources import Sources
from keyrun.model.ids import canonical_json, digest_of

if TYPE_CHECKING:
    from keyrun.diagnose.junit import Report

_SET_UP = re.compile(r"#(?:initializationError|classMethod|executionError)$|^[^#]*$")
"""The names under which runners report a class that could not be set up."""
_SEVERITY = {"skipped": 0, "passed": 1, "flaky": 2, "failed": 3}


def conclude(scanner: Scanner, log: Log, reports: Mapping[str, "Report"], sources: Sources, passed: bool) -> Findings:
    """`passed` is the host's verdict, which nothing in a log or a report overturns."""
    seen = scanner.finish()
    reported = _retries_merged([test for report in reports.values() for test in report.tests], passed)
    notes = [f'the report "{path}" is not whole: {report.note}' for path, report in reports.items() if report.note]
    logged = _logged_tests(seen, sources)
    if passed:
        # A passing task's log may quote failures, as the tests of a test tool do.
        tests = reported or [test for test in logged if test.status != "failed"]
        if failed := sum(test.status == "failed" for test in tests):
            notes.append(f"it passed, although its reports list {failed} failed {'test' if failed == 1 else 'tests'}")
        return Findings(True, tuple(sorted(tests)), notes=tuple(notes))

    tests = _combined(reported, logged, is_whole=not notes)
    failing = [test for test in tests if test.status == "failed"]
    certainty = next((each for each in Certainty if seen.errors[each]), None)
    errors = sorted(seen.errors[certainty], key=lambda error: error.at) if certainty is not None else []
    shown = excerpt(log, scanner.first_line, scanner.last_line, [error.span for error in errors])
    first = _problem(errors[0], sources) if errors else None
    if certainty != Certainty.REPORTED and failing:
        first = failing[0].problem or first
    if first is None and (
        said := [line for line in shown.text.split("\n") if line and not line.startswith("keyrun: ")]
    ):
        first = Problem(None, None, stable.message(said[-1]))

    is_understood = bool(failing) or (certainty is not None and certainty <= Certainty.PLACED)
    others = _others(seen, Certainty.WORDED if is_understood else Certainty.VAGUE)
    signs = [_sign(problem.path, problem.message) for problem in (_problem(error, sources) for error in others)]
    if not is_understood and not (certainty == Certainty.WORDED and first and len(first.message.split()) > 2):
        signs.append(_sign(scanner.last_line - scanner.first_line, shown.text))
    has_all = seen.failures_counted is not None and 0 < seen.failures_counted <= len(failing)
    has_all |= seen.failures_counted is None and bool(reported) and not notes
    got_through = has_all and not seen.stopped_early
    signs += _further_signs(seen) + ([_sign("not through")] if failing and not got_through else [])
    # While tests run, what only reads like an error is more likely their own logging.
    stray = _others(seen, Certainty.REPORTED) or any(0 < seen.counted_at < error.at for error in others)
    only_tests_failed = bool(failing) and got_through and not (stray or _has_set_up_failure(failing))
    return Findings(
        False, tuple(sorted(tests)), first, shown, tuple(sorted(signs)), only_tests_failed, seen.is_cut, tuple(notes)
    )


def _problem(error: Error, sources: Sources) -> Problem:
    places, near = list(error.places), None
    if error.scope and error.scope.scheme == "go":
        near = sources.go_folder(error.scope.name)
    elif error.scope:
        places.append((error.scope.name, None))
    return Problem(*sources.locate(places, near), stable.message(error.message))


def _logged_tests(seen: Sightings, sources: Sources) -> list[TestResult]:
    problems: dict[str, tuple[Problem, Span]] = {}
    for error in seen.errors[Certainty.REPORTED]:
        if error.scope and error.test is not None:
            name = test_id(error.scope.scheme, scope_name(error.scope, sources), error.test)
            problems[name] = problems.get(name) or (_problem(error, sources), error.span)
    scopes: dict[tuple[str, str], str] = {}
    worst: dict[str, TestResult] = {}
    for scope, name, status, took in seen.tests:
        if (scope.scheme, scope.name) not in scopes:
            scopes[scope.scheme, scope.name] = scope_name(scope, sources)
        name = test_id(scope.scheme, scopes[scope.scheme, scope.name], name)
        if name not in worst or _SEVERITY[status] > _SEVERITY[worst[name].status]:
            worst[name] = TestResult(name, status, took, *problems.get(name, (None, None)))
    return list(worst.values())


def _retries_merged(tests: Iterable[TestResult], passed: bool) -> list[TestResult]:
    """Some runners list each try of a test as a test. In a task that failed, two tests may just share a name."""
    merged: dict[str, TestResult] = {}
    for test in tests:
        earlier = merged.get(test.test_id)
        if earlier is None or _SEVERITY[test.status] > _SEVERITY[earlier.status]:
            merged[test.test_id] = test
        if earlier and passed and {earlier.status, test.status} == {"passed", "failed"}:
            merged[test.test_id] = merged[test.test_id]._replace(status="flaky")
    recovered = {test.test_id.partition("#")[0] for test in merged.values() if test.status == "passed" and passed}
    return [
        test._replace(status="flaky")
        if test.status == "failed" and _SET_UP.search(test.test_id) and test.test_id.partition("#")[0] in recovered
        else test
        for test in merged.values()
    ]


def _combined(reported: list[TestResult], logged: list[TestResult], *, is_whole: bool) -> list[TestResult]:
    """Reports name the tests. The log adds the failures that they lack, unless those are the same by other names."""
    if not reported:
        return logged
    tests = {test.test_id: test for test in reported}
    failed = [test for test in logged if test.status == "failed"]
    is_short = not is_whole or len(failed) > sum(test.status == "failed" for test in reported)
    names = "\n".join([_letters(test.test_id) for test in reported if test.status == "failed"][:MAX_ERRORS])
    for test in failed:
        known = tests.get(test.test_id)
        if known and known.status == "failed":
            tests[test.test_id] = known._replace(problem=test.problem or known.problem, span=test.span)
        elif not (known and known.status == "flaky") and (
            is_short or _letters(re.split(r"#|::| > ", test.test_id)[-1]) not in names
        ):
            tests[test.test_id] = test
    return list(tests.values())


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def _has_set_up_failure(failing: Sequence[TestResult]) -> bool:
    return any(_SET_UP.search(test.test_id) for test in failing)


def _others(seen: Sightings, least: Certainty) -> list[Error]:
    return [
        error for certainty in Certainty if certainty <= least for error in seen.errors[certainty] if error.test is None
    ]


def _further_signs(seen: Sightings) -> list[str]:
    """For what a test's one message does not tell: its further failures, as in a subtest or a teardown."""
    signs, known = [], set()
    for error in seen.errors[Certainty.REPORTED]:
        if error.scope and error.test is not None:
            test = error.scope.name, error.test
            if test in known:
                signs.append(_sign(*test, stable.message(error.message)))
            known.add(test)
    return signs


def _sign(*parts: object) -> str:
    return digest_of(canonical_json(parts))[:12]
