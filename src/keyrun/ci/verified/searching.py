"""The search for one breakage's culprit, on protected workers, and the fresh runs that confirm it."""

from contextlib import suppress
from typing import NamedTuple

from keyrun.ci import holdings
from keyrun.ci.advancing import ended_by_errors
from keyrun.ci.backlog import Waiting
from keyrun.ci.endings import end_run
from keyrun.ci.hub import Hub
from keyrun.ci.proposals import Proposer
from keyrun.ci.rows import CHANGES, REPOS, RUNS, RunRow
from keyrun.ci.session import open_session
from keyrun.ci.verified.rows import BREAKAGES, Breakage
from keyrun.ci.verified.values import BreakageState
from keyrun.diagnose.findings import Findings
from keyrun.local.aside import run_aside
from keyrun.local.culprit import candidates, culprit
from keyrun.local.evidence import last_failure
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, MachineError, UsageError
from keyrun.model.ids import GitId
from keyrun.model.plain import plain
from keyrun.model.results import UNFINISHED, TaskRun
from keyrun.plan import graph

_FURTHEST = 100
"""Commits, where the task is not known to have passed."""
_CONFIRMATIONS = 2
_LATER_TRIED = 10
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
        (git := Proposer(hub, repo, is_patient=True)).mirror.ensure(change)
        try:
            found = _Search(hub, session, git, run, breakage).find()
        except Waiting:  # the server is stopping
            return 1
        with hub.db.transaction():
            end_run(hub, run, "PASSED", answer=plain(found))
    return None


class _Search:
    def __init__(self, hub: Hub, session: Session, git: Proposer, run: RunRow, breakage: Breakage) -> None:
        self._hub, self._session, self._git, self._run, self._breakage = hub, session, git, run, breakage
        self._name, self._bad = breakage.task, breakage.bad
        self._test: str | None = (run.request.arguments or {}).get("test")
        self._sought = {self._test} if self._test else set(breakage.tests)

    def find(self) -> Finding:
        defined, good = Project.at(self._session, self._bad).definitions.tasks, self._breakage.good
        if not (needed := graph.with_dependencies(defined, graph.named(self._name, defined))):
            return Finding("unexplained", "it is an emitted task, whose history cannot be searched")
        if opened := next((task for task in needed.values() if task.recipe.level == "open"), None):
            return Finding("unexplained", f'"{opened.name}" is open, and so is not run unasked')
        if not (good and self._git.mirror.is_ancestor(good, self._bad)):
            good = self._git.mirror.first_parents(self._bad, None)[-_FURTHEST:][0]
        while good != self._bad:
            found = culprit(self._session, self._name, good, self._bad, test=self._test, jobs=None)
            if found.reason == "passes_at_bad":
                return Finding("flaky", "it passed when it was run again")
            if found.reason in _NO_CULPRIT:
                return Finding(
                    "unexplained", " ".join([_NO_CULPRIT[found.reason], *(each[:12] for each in found.suspects[:10])])
                )
            if not found.culprit:
                return self._unless_flaky("no commit has changed its inputs since it passed")
            if not (mended := self._mended_after(found.culprit)):
                return self._confirm(found.culprit, (found.subject or "")[:300])
            good = mended
        return self._unless_flaky(
            "it still fails after the revert" if self._breakage.good else "it has failed from the start"
        )

    def _unless_flaky(self, why: str) -> Finding:
        is_broken = self._fails_alike(self._trial(self._bad, afresh=True))
        return Finding("unexplained", why) if is_broken else Finding("flaky", "it passed when it was run again")

    def _mended_after(self, suspect: GitId) -> GitId | None:
        """A search takes a task to stay broken, but it may have been mended and broken again. Undoing the suspect
        shows in one run that it was not."""
        earlier = candidates(self._session, self._name, suspect, self._bad)[:-1] if suspect != self._bad else []
        with suppress(UsageError, DefinitionError):  # such as a conflict
            if not earlier or not self._fails_alike(self._trial(self._without(suspect))):
                return None
        for commit in reversed(earlier[-_LATER_TRIED:]):
            with suppress(DefinitionError):
                trial = self._trial(commit)
                if not trial.failed or (trial.only_tests_failed and not self._fails_alike(trial)):
                    return commit
        return None

    def _without(self, suspect: GitId) -> GitId:
        """It is kept with the change, so that any server can supply it."""
        hub, git = self._hub, self._git
        made = git.commit(git.applied(suspect, f"{suspect}^", self._bad), self._bad, "Without the suspect", 0)
        pack = holdings.keep(hub, self._run.repository, git.mirror.pack(made, self._bad))
        CHANGES.update(hub.db, self._run.change, base=made, pack=pack)
        return made

    def _confirm(self, suspect: GitId, subject: str) -> Finding:
        at, tests, results = suspect[:12], set(self._breakage.tests), self._session.store.results
        about = self._breakage.repository, self._breakage.branch, self._name
        condition = (
            "repository = ? AND branch = ? AND task = ? AND culprit IN (SELECT id FROM culprits WHERE commit_id = ?)"
        )
        for known in BREAKAGES.select(self._hub.db, condition, *about, suspect):
            if tests == set(known.tests):
                return Finding("found", known.why, suspect, subject, known.tests)
        for _ in range(_CONFIRMATIONS):
            trial = self._trial(suspect, afresh=True)
            if not self._fails_alike(trial) or any(task.verdict == "flaky" for task in trial.failed):
                return Finding("flaky", f"it both passes and fails at {at}")
            self._sought &= trial.tests
            tests &= trial.tests
        if any(task.key and results.passed_only_before_merging(task.key) for task in trial.failed):
            return Finding(
                "unexplained", f"it fails since {at}, but passed before that merge with the very same inputs"
            )
        before = self._trial(self._session.repository.commit(f"{suspect}^"), afresh=True)
        if before.failed and not (before.only_tests_failed and (self._sought - before.tests or not self._sought)):
            return Finding("unexplained", f"it fails before {at} too")
        why = f"run afresh, it failed {_CONFIRMATIONS} times at {at}, and not at its parent"
        return Finding("found", why, suspect, subject, tuple(sorted(tests - before.tests)))

    def _fails_alike(self, trial: _Trial) -> bool:
        if self._sought:
            return not self._sought.isdisjoint(trial.tests)
        return bool(trial.failed) and not (trial.tests and trial.only_tests_failed)

    def _trial(self, commit: GitId, *, afresh: bool = False) -> _Trial:
        """Where the task does not exist, nothing fails."""
        project, results = Project.at(self._session, commit), self._session.store.results
        names = graph.named(self._name, project.definitions.tasks)
        ended = run_aside(project, names, afresh=set(names) if afresh else set())
        if broken := next((task for task in ended.values() if task.verdict == "machine"), None):
            raise MachineError("machine", f'"{broken.task}" could not be run: {broken.message}', "")
        if untested := next((ended[each] for each in names if ended[each].status not in ("PASSED", "FAILED")), None):
            raise DefinitionError("never_ran", f"it cannot be tested at {commit[:12]}: {untested.message}", "")
        failed = [ended[each] for each in names if ended[each].status == "FAILED"]
        found = [
            last_failure(self._session, results.execution(task.execution or "")) or Findings(False) for task in failed
        ]
        tests = {test for each in found for test in each.failing}
        return _Trial(failed, tests, all(each.failing and each.only_tests_failed for each in found))
