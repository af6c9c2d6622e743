"""The search for one breakage's culprit, on protected workers, and the fresh runs that confirm it."""

from typing import NamedTuple

from keyrun.ci.advancing import ended_by_errors
from keyrun.ci.backlog import Waiting
from keyrun.ci.endings import end_run
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, REPOS, RUNS
from keyrun.ci.session import open_session
from keyrun.ci.verified.rows import BREAKAGES, Breakage
from keyrun.ci.verified.values import BreakageState
from keyrun.diagnose.findings import Findings
from keyrun.local.aside import run_aside
from keyrun.local.culprit import culprit
from keyrun.local.evidence import last_failure
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, MachineError
from keyrun.model.ids import GitId
from keyrun.model.plain import plain
from keyrun.model.results import UNFINISHED, TaskRun
from keyrun.plan import graph

_FURTHEST = 100
"""Commits, where the task is not known to have passed."""
_CONFIRMATIONS = 2
_NO_CULPRIT = {
    "fails_at_good": "it fails as far back as the search went",
    "untestable": "it cannot be tested between the suspects",
}


class Finding(NamedTuple):
    state: BreakageState
    why: str
    culprit: GitId | None = None
    subject: str = ""
    tests: tuple[str, ...] = ()


class _Trial(NamedTuple):
    failed: list[TaskRun]
    tests: set[str]
    only_tests_failed: bool


def search(hub: Hub, run_id: str) -> float | None:
    run = RUNS.get(hub.db, run_id)
    if run.status not in UNFINISHED:
        return None
    change, repo = CHANGES.get(hub.db, run.change), REPOS.get(hub.db, run.repository)
    (breakage,) = BREAKAGES.select(
        hub.db, "repository = ? AND branch = ? AND search = ?", repo.name, change.branch, run.id
    )
    with ended_by_errors(hub, run, "breakage"), open_session(hub, repo, change, run) as session:
        (mirror := Mirror(hub, repo)).ensure(change)
        good = breakage.good
        if not (good and mirror.is_ancestor(good, breakage.bad)):
            good = mirror.first_parents(breakage.bad, None)[-_FURTHEST:][0]
        try:
            found = _find(session, breakage, good, (run.request.arguments or {}).get("test"))
        except Waiting:  # the server is stopping
            return 1
        with hub.db.transaction():
            end_run(hub, run, "PASSED", answer=plain(found))
    return None


def _find(session: Session, breakage: Breakage, good: GitId, test: str | None) -> Finding:
    name, defined = breakage.task, Project.at(session, breakage.bad).definitions.tasks
    if not (needed := graph.with_dependencies(defined, graph.named(name, defined))):
        return Finding("unexplained", "it is an emitted task, whose history cannot be searched")
    if opened := next((task for task in needed.values() if task.recipe.level == "open"), None):
        return Finding("unexplained", f'"{opened.name}" is open, and so is not run unasked')
    sought = {test} if test else set(breakage.tests)
    found = culprit(session, name, good, breakage.bad, test=test, jobs=None) if good != breakage.bad else None
    if found and found.reason == "passes_at_bad":
        return Finding("flaky", "it passed when it was run again")
    if found and found.reason in _NO_CULPRIT:
        return Finding(
            "unexplained", _NO_CULPRIT[found.reason] + "".join(f" {each[:12]}" for each in found.suspects[:10])
        )
    if found and found.culprit:
        return _confirm(session, name, sought, found.culprit, found.subject or "")
    if not _fails_alike(_afresh(session, name, breakage.bad), sought):
        return Finding("flaky", "it passed when it was run again")
    if found:
        return Finding("unexplained", "no commit has changed its inputs since it passed")
    return Finding(
        "unexplained", "it still fails after the revert" if breakage.good else "it has failed from the start"
    )


def _confirm(session: Session, name: str, sought: set[str], suspect: GitId, subject: str) -> Finding:
    at = suspect[:12]
    for _ in range(_CONFIRMATIONS):
        trial = _afresh(session, name, suspect)
        if not _fails_alike(trial, sought) or any(task.verdict == "flaky" for task in trial.failed):
            return Finding("flaky", f"it both passes and fails at {at}")
        sought &= trial.tests
    if any(task.key and session.store.results.passed_only_before_merging(task.key) for task in trial.failed):
        return Finding("unexplained", f"it fails since {at}, but passed before that merge with the very same inputs")
    before = _afresh(session, name, session.repository.commit(f"{suspect}^"))
    if before.failed and not (before.only_tests_failed and (sought := sought - before.tests)):
        return Finding("unexplained", f"it fails before {at} too")
    why = f"run afresh, it failed {_CONFIRMATIONS} times at {at}, and not at its parent"
    return Finding("found", why, suspect, subject[:300], tuple(sorted(sought)))


def _fails_alike(trial: _Trial, sought: set[str]) -> bool:
    return bool(trial.failed) and (not sought or not sought.isdisjoint(trial.tests))


def _afresh(session: Session, name: str, commit: GitId) -> _Trial:
    """Where the task does not exist, nothing fails."""
    project = Project.at(session, commit)
    names = graph.named(name, project.definitions.tasks)
    ended = run_aside(project, names, afresh=set(names))
    if broken := next((task for task in ended.values() if task.verdict == "machine"), None):
        raise MachineError("machine", f'"{broken.task}" could not be run: {broken.message}', "")
    if untested := next((ended[each] for each in names if ended[each].status not in ("PASSED", "FAILED")), None):
        raise DefinitionError("never_ran", f"it cannot be tested at {commit[:12]}: {untested.message}", "")
    failed, results = [ended[each] for each in names if ended[each].status == "FAILED"], session.store.results
    found = [last_failure(session, results.execution(task.execution or "")) or Findings(False) for task in failed]
    return _Trial(
        failed, {test for each in found for test in each.failing}, all(each.only_tests_failed for each in found)
    )
