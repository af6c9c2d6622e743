"""Telling a forge how a commit stands. It is worked out afresh each time, and only what has changed is posted."""

from collections.abc import Iterator
from typing import NamedTuple

from keyrun.ci import policy
from keyrun.ci.forges import forge_of
from keyrun.ci.hub import Hub
from keyrun.ci.markdown import EXCUSES, described, fenced
from keyrun.ci.questions import failures_of
from keyrun.ci.repositories import run_page
from keyrun.ci.rows import CHANGES, Change, Repo, RunRow, new_id
from keyrun.ci.runs import latest_runs
from keyrun.ci.sources import active_repo
from keyrun.forge.protocol import Annotation, Forge, Report, ReportState
from keyrun.local.failures import Failure
from keyrun.model.ids import GitId, canonical_json, digest_of
from keyrun.model.results import UNFINISHED

_WORST_FIRST: tuple[ReportState, ...] = ("failed", "error", "held", "running", "queued", "canceled", "passed")
_FAILURES_SHOWN = 10
_POSTED = """INSERT INTO reports VALUES (?, ?, ?, ?, ?) ON CONFLICT (repository, commit_id, context)
             DO UPDATE SET digest = excluded.digest, receipt = excluded.receipt"""
_NOTED = "SELECT digest FROM reports WHERE repository = ? AND commit_id = ? AND context = ?"


class _Standing(NamedTuple):
    state: ReportState
    title: str
    run: RunRow | None = None
    is_detailed: bool = False


def context_of(repo: Repo, change: Change, check: str | None) -> str:
    """None is the verdict. A forge keeps checks by commit, so only what a protected target has judged gets the names
    that branch protection asks for: else a commit could get them on a branch with laxer rules."""
    suffix = " (push)"
    if change.kind in ("pull_request", "merge_queue"):
        suffix = "" if policy.is_protected(repo, change.target or "") else " (unprotected)"
    return f"keyrun/{'verdict' if check is None else check}{suffix}{' (shadow)' * repo.automation.shadow}"


def report(hub: Hub, subject: str) -> None:
    name, commit = subject.split(" ")
    if not (repo := active_repo(hub, name)) or not (forge := forge_of(hub, repo)):
        return
    query = "SELECT context, digest, receipt FROM reports WHERE repository = ? AND commit_id = ?"
    posted = {context: (digest, receipt) for context, digest, receipt in hub.db.execute(query, (name, commit))}
    standings = _standings(hub, repo, commit)
    # What blocks a merge goes first, so that no other post's failure keeps it back.
    for context in sorted(standings, key=lambda each: ("verdict" in each) == (standings[each].state == "passed")):
        standing = _harmless(standings[context]) if repo.automation.shadow else standings[context]
        state, title, run, _ = standing
        digest = digest_of(canonical_json([state, title, run and (run.id, run.status in UNFINISHED)]))
        before, receipt = posted.get(context, (None, None))
        if digest != before and (before or state != "canceled"):
            _post(hub, forge, (name, commit, context), _report(hub, context, standing), digest, receipt)


def _post(hub: Hub, forge: Forge, which: tuple[str, str, str], said: Report, digest: str, receipt: str | None) -> None:
    """A post may arrive though its answer does not, and after that of a server which has taken this one for dead."""
    noted = mark = new_id("unknown")
    hub.db.execute(_POSTED, (*which, mark, receipt))
    try:
        receipt, noted = forge.post(GitId(which[1]), said, receipt), digest
    finally:
        with hub.db.transaction():
            if hub.db.value(_NOTED, *which) == mark:
                hub.db.execute(_POSTED, (*which, noted, receipt))
            else:  # there is no telling which of the two the forge shows
                hub.db.execute(_POSTED, (*which, "unknown", None))
                hub.wakes.wake("report", " ".join(which[:2]))


def _harmless(standing: _Standing) -> _Standing:
    """Bots and agents wait for every check, required or not. Under this name a pass lets nothing in."""
    state, title = standing.state, standing.title
    return standing if state == "canceled" else standing._replace(state="passed", title=f"Does not block. {title}")


def _standings(hub: Hub, repo: Repo, commit: str) -> dict[str, _Standing]:
    """Where several live changes have this commit, the worst counts."""
    changes = CHANGES.select(hub.db, "repository = ? AND commit_id = ? ORDER BY number", repo.name, commit)
    found: dict[str, list[tuple[bool, int, _Standing]]] = {}
    for change in {change.ref: change for change in changes if change.is_reported}.values():
        for check, standing in _of_change(hub, change):
            entry = not change.is_current, _WORST_FIRST.index(standing.state), standing
            found.setdefault(context_of(repo, change, check), []).append(entry)
    return {context: min(entries, key=lambda entry: entry[:2])[2] for context, entries in found.items()}


def _of_change(hub: Hub, change: Change) -> Iterator[tuple[str | None, _Standing]]:
    required = []
    for run in latest_runs(hub, change):
        yield run.check_name, (standing := _of_run(hub, run))
        required += [standing] if run.check_name in change.required else []
    has_verdict = change.kind in ("pull_request", "merge_queue")
    if has_verdict and not change.is_prepared:
        yield None, _Standing("queued", "Queued") if change.is_current else _Standing("canceled", "Canceled")
    elif has_verdict:
        worst = min(required, key=lambda each: _WORST_FIRST.index(each.state), default=_Standing("passed", ""))
        names = ", ".join(change.required)
        if worst.state == "passed" and change.awaits_approval:
            yield None, _Standing("held", "Held for approval", worst.run)
        elif worst.state == "passed":
            yield None, _Standing("passed", f"Passed: {names}" if names else "No check runs before a merge", worst.run)
        elif worst.state in ("queued", "running"):
            yield None, _Standing("running", f"Waiting for {names}", worst.run)
        else:
            yield None, worst._replace(title=f"{worst.run and worst.run.check_name}: {worst.title}", is_detailed=False)


def _of_run(hub: Hub, run: RunRow) -> _Standing:
    if run.error:
        place = "".join(f"{part}:" for part in (run.error.path, run.error.line) if part)
        state: ReportState = "error" if run.error.exit_status == 3 else "failed"
        return _Standing(state, f"{place} {run.error.message}".strip(), run, True)
    if run.request.kind == "external" and run.status in ("PASSED", "FAILED"):
        return _Standing(
            "passed" if run.status == "PASSED" else "failed", run.answer["title"] or run.status.title(), run
        )
    query = "SELECT task, verdict FROM run_tasks WHERE run = ? AND status = 'FAILED' ORDER BY task"
    # A failure is told at once, while other tasks still run.
    if run.status != "CANCELED" and (failed := hub.db.execute(query, (run.number,))):
        task, verdict = next((each for each in failed if each[1] == "code"), failed[0])
        more = f", and {len(failed) - 1} more" if len(failed) > 1 and run.status == "FAILED" else ""
        is_machine = all(verdict == "machine" for _, verdict in failed)
        return _Standing(
            "error" if is_machine else "failed", f"{task} failed{EXCUSES.get(verdict, '')}{more}", run, True
        )
    if run.status == "FAILED":
        query = """SELECT task || ' did not run: ' || message FROM run_tasks
                   WHERE run = ? AND key IS NOT NULL AND status = 'SKIPPED'"""
        return _Standing("failed", hub.db.value(query, run.number) or "Failed", run)
    if run.held:
        return _Standing("held", f"Held for {run.held.reason}: {run.held.message}", run)
    if run.status == "PASSED":
        counts = run.counts or {}
        said = ", ".join(f"{counts[name]} {name}" for name in ("hit", "joined", "ran") if counts.get(name))
        return _Standing("passed", f"Passed: {said or 'no task is affected'}", run)
    states: dict[str, ReportState] = {"QUEUED": "queued", "RUNNING": "running"}
    return _Standing(states.get(run.status, "canceled"), run.status.title(), run)


def _report(hub: Hub, context: str, standing: _Standing) -> Report:
    state, title, run, is_detailed = standing
    if run is None:
        return Report(context, state, title)
    parts, annotations = [f"`keyrun runs show {run.id}`"], []
    if run.error and is_detailed:
        parts.append(fenced(f"{run.error.message}\n{run.error.hint}"))
        annotations += (
            [Annotation(run.error.path, run.error.line or 1, run.error.code, run.error.message)]
            if run.error.path
            else []
        )
    elif is_detailed:
        found = failures_of(hub, [run])
        failing = [each for each in (*found.failures, *found.pre_existing, *found.flaky) if each.status == "FAILED"]
        parts += map(described, failing[:_FAILURES_SHOWN])
        annotations = list(dict.fromkeys(each for failure in failing for each in _annotations(failure)))
    elsewhere = run.answer["url"] if run.request.kind == "external" and run.answer else None
    return Report(context, state, title, "\n\n".join(parts), elsewhere or run_page(hub, run), annotations)


def _annotations(failure: Failure) -> Iterator[Annotation]:
    if failure.verdict != "code":
        return
    new = [test for test in failure.failing_tests if test.path and not (test.pre_existing or test.quarantined)]
    for test in new:
        yield Annotation(test.path or "", test.line or 1, test.test_id, test.message or "It failed.")
    if not new and (first := failure.first_error) and first.path:
        yield Annotation(first.path, first.line or 1, failure.task, first.message)
