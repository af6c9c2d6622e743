"""Failures, tests, culprits and audits, as text for people."""

from keyrun.cli.text import LISTED, labelled, table, took
from keyrun.local.audit import Audit
from keyrun.local.culprit import Culprit
from keyrun.local.failures import FailingTest, Failure, Failures
from keyrun.local.tests import Tests
from keyrun.model.wording import counted

_VERDICTS = {
    "code": "the code failed",
    "machine": "the machine failed, so the code was not tested",
    "pre_existing": "it fails alike at the base",
    "flaky": "flaky",
}


def failures(value: Failures) -> str:
    return "\n\n".join(map(failure, [*value.failures, *value.pre_existing, *value.flaky])) or "Nothing failed."


def failure(value: Failure) -> str:
    if value.verdict not in _VERDICTS:
        return f"{value.task}: {value.status}" + (f", as {value.message}" if value.message else "")
    kind = f" ({value.failure_kind})" if value.failure_kind else ""
    rows = [("ended", value.message)] if value.message else []
    if (first := value.first_error) and first.message != value.message:
        place = "".join(f"{part}:" for part in first[:2] if part)
        rows.append(("error", f"{place} {first.message}".lstrip()))
    rows += labelled("tests", map(_test, value.failing_tests))
    rows += labelled("needs", value.undeclared_inputs)
    rows += labelled("fix", [value.fix.hint, value.fix.line_to_add] if value.fix else [])
    rows += labelled("note", value.notes)
    rows.append(("repro", value.repro.command))
    lines = [f"{value.task}: {value.status}{kind}, {_VERDICTS[value.verdict]}", *table(("", *row) for row in rows)]
    if value.excerpt.text:
        lines.append(f"  log, lines {value.excerpt.log_range}" if value.excerpt.log_range else "  log of a failed run")
        lines += [f"  | {line}".rstrip() for line in value.excerpt.text.split("\n")]
    return "\n".join(lines)


def _test(test: FailingTest) -> str:
    marks = {"pre-existing": test.pre_existing, "quarantined": test.quarantined}
    said = [mark for mark, holds in (marks | {f"flake score {test.flaky_score}": test.flaky_score}).items() if holds]
    return test.test_id + (f" ({', '.join(said)})" if said else "")


def tests(value: Tests) -> str:
    rows = [
        (
            f"{t.flaky_score:.3f}",
            *map(str, (t.flakes, t.failures, t.runs)),
            took(t.duration_s),
            t.task,
            t.test_id + " (quarantined)" * t.quarantined,
        )
        for t in value.tests
    ]
    return (
        "\n".join(table([("score", "flakes", "failures", "runs", "time", "task", "test"), *rows]))
        if rows
        else "No such test is known."
    )


def culprit(value: Culprit) -> str:
    answer = {
        "found": f"{value.culprit} broke {value.task}: {value.subject}",
        "passes_at_bad": f"No culprit: {value.task} passes at the bad commit, so its failure there was a flake.",
        "fails_at_good": f"No culprit: {value.task} already fails at the good commit.",
        "unchanged": f"No culprit: no commit between them changes {value.task}.",
        "untestable": f"No single culprit: {value.task} cannot be tested, or fails otherwise, around these commits.",
    }[value.reason]
    suspects = table(("", *row) for row in labelled("suspects", value.suspects)) if value.reason == "untestable" else []
    effort = f"{counted(value.candidates, 'candidate')} of {counted(value.commits, 'commit')}"
    steps = table((step.outcome, step.commit[:12], step.source) for step in value.steps)
    return "\n".join(
        [
            *steps,
            answer,
            *suspects,
            f"Confidence {value.confidence:.1%}; {effort}, {counted(value.executions, 'execution')}.",
        ]
    )


def audit(value: Audit) -> str:
    rows: list[tuple[str, ...]] = []
    for finding in value.revoked[:LISTED]:
        rows.append(
            ("revoked", finding.task or finding.key[:12], f"{finding.problem.replace('_', ' ')}: {finding.detail}")
        )
        rows += [("", "", path) for _, path in labelled("", finding.files)]
    rows += [("skipped", *skipped) for skipped in value.skipped]
    checked = f"Checked {counted(value.checked, 'result')}: {value.damaged} damaged."
    return "\n".join([*table(rows), f"{checked} Ran {value.rerun} again: {value.wrong} wrong."])
