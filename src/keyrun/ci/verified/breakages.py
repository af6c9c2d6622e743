"""From a failed verification to a search, and from that search's answer to a culprit."""

import time
from collections.abc import Sequence
from itertools import takewhile

from keyrun.admission.budgets import Account
from keyrun.ci import preflights
from keyrun.ci.hub import Hub
from keyrun.ci.markdown import described
from keyrun.ci.mirror import Mirror
from keyrun.ci.questions import failures_of
from keyrun.ci.rows import CHANGES, RUNS, Change, Repo, Request, RunRow, new_id
from keyrun.ci.runs import latest_runs
from keyrun.ci.verified import moving, proof, stalls
from keyrun.ci.verified.rows import BREAKAGES, CULPRITS, Breakage, Culprit
from keyrun.ci.verified.searching import Finding
from keyrun.local.failures import Failure
from keyrun.model.ids import GitId
from keyrun.model.plain import revive
from keyrun.model.results import UNFINISHED, TaskRun
from keyrun.model.task import unsharded
from keyrun.store.history import History

_SEARCHES, _OPEN = 3, 10
"""For one branch. One commit can break hundreds of tasks, and its revert mends them all."""
_IS_OPEN = "repository = ? AND branch = ? AND closed_at IS NULL"


def triage(hub: Hub, repo: Repo, branch: str) -> None:
    for breakage in BREAKAGES.select(
        hub.db, "repository = ? AND branch = ? AND state = 'searching'", repo.name, branch
    ):
        if (search := RUNS.get(hub.db, breakage.search)).status not in UNFINISHED:
            _conclude(hub, breakage, search)
    change, runs = next(proof.judged(hub, repo.name, branch), (None, list[RunRow]()))
    if not change:
        return
    failing = {run.id: failures_of(hub, [run]).failures for run in runs if run.status == "FAILED"}
    for breakage in BREAKAGES.select(hub.db, f"{_IS_OPEN} AND blocks = 1", repo.name, branch):
        if _is_over(hub, repo, breakage, change, [each for found in failing.values() for each in found]):
            BREAKAGES.update(hub.db, breakage.id, closed_at=time.time())
    if not proof.lack_of(hub, change):
        return
    with hub.db.transaction():
        for run in runs:
            for failure in failing.get(run.id, ()):
                if failure.verdict == "code" and change.commit_id:
                    _open_if_new(hub, repo, branch, run, failure, change.commit_id)
        stalls.look_at(hub, CHANGES.get(hub.db, change.id))


def note_pre_existing(hub: Hub, repo: Repo, change: Change, run: RunRow, failure: Failure) -> None:
    """In a transaction. If the target's verification has the task, that finds the culprit by itself."""
    branch, task = change.target or "", unsharded(failure.task)
    verified = (latest_runs(hub, each) for each in proof.versions(hub, repo.name, branch)[:3])
    same = "repository = ? AND branch = ? AND task = ? AND bad = ?"
    is_known = BREAKAGES.first(hub.db, same, repo.name, branch, task, change.base)
    if change.base and not is_known and not any(_tasks_of(hub, runs, task) for runs in verified):
        _open(hub, repo, branch, run, failure, _tests_of(failure), None, change.base, blocks=False)


def is_being_mended(hub: Hub, repo: Repo, branch: str) -> bool:
    if not repo.automation.verifies or moving.state_of(hub, repo.name, branch).stopped:
        return False
    reverting = "culprit IN (SELECT id FROM culprits WHERE state IN ('found', 'reverting', 'proposed', 'merged'))"
    condition = f"{_IS_OPEN} AND blocks = 1 AND (state = 'searching' OR {reverting})"
    return BREAKAGES.first(hub.db, condition, repo.name, branch) is not None


def _tests_of(failure: Failure) -> list[str]:
    return [test.test_id for test in failure.failing_tests if not test.quarantined]


def _tasks_of(hub: Hub, runs: Sequence[RunRow], task: str) -> list[TaskRun]:
    """With all of its shards."""
    query = "SELECT task FROM run_tasks WHERE run = ?1 AND (task = ?2 OR substr(task, 1, ?3) = ?2 || '#')"
    names = ((run, name) for run in runs for name in hub.db.column(query, run.number, task, len(task) + 1))
    return [found for run, name in names if (found := History(hub.db, bool).task(run.record, name))]


def _is_over(hub: Hub, repo: Repo, breakage: Breakage, newest: Change, failing: list[Failure]) -> bool:
    """Whatever fails after its revert has been merged is another breakage."""
    first = CHANGES.get(hub.db, RUNS.get(hub.db, breakage.run).change).number
    for _, runs in takewhile(lambda each: each[0].number >= first, proof.judged(hub, repo.name, breakage.branch)):
        if not any(run.error for run in runs) and all(
            t.status == "PASSED" for t in _tasks_of(hub, runs, breakage.task)
        ):
            return True
    own = [each for each in failing if unsharded(each.task) == breakage.task]
    is_complete = own and all(0 < len(each.failing_tests) == each.failing_test_count for each in own)
    if is_complete and breakage.tests and not any(set(_tests_of(each)) & set(breakage.tests) for each in own):
        return True
    merged = CULPRITS.get(hub.db, breakage.culprit).merged_as if breakage.culprit else None
    if not (merged and newest.commit_id):
        return False
    (mirror := Mirror(hub, repo, is_patient=False)).ensure(newest)
    return mirror.is_ancestor(merged, newest.commit_id) and not mirror.is_ancestor(merged, breakage.bad)


def _open_if_new(hub: Hub, repo: Repo, branch: str, run: RunRow, failure: Failure, bad: GitId) -> None:
    task, condition = unsharded(failure.task), "repository = ? AND branch = ? AND task = ? AND blocks = 1"
    known = BREAKAGES.select(hub.db, f"{condition} AND (closed_at IS NULL OR run = ?)", repo.name, branch, task, run.id)
    tests = [test for test in _tests_of(failure) if not any(test in each.tests for each in known)]
    if (tests or not known) and not any(each.state == "searching" for each in known):
        last = BREAKAGES.first(
            hub.db, f"{condition} AND culprit IS NOT NULL ORDER BY number DESC", repo.name, branch, task
        )
        good = CULPRITS.get(hub.db, last.culprit).merged_as if last and last.culprit and last.closed_at else None
        for change, runs in proof.judged(hub, repo.name, branch):
            if last and good and change.created_at < last.opened_at:
                break
            if not any(each.error for each in runs) and all(t.status == "PASSED" for t in _tasks_of(hub, runs, task)):
                good = change.commit_id
                break
        _open(hub, repo, branch, run, failure, tests, good, bad, blocks=True)


def _open(
    hub: Hub,
    repo: Repo,
    branch: str,
    run: RunRow,
    failure: Failure,
    tests: list[str],
    good: GitId | None,
    bad: GitId,
    *,
    blocks: bool,
) -> None:
    others = BREAKAGES.select(hub.db, f"{_IS_OPEN} AND blocks = ?", repo.name, branch, blocks)
    task = unsharded(failure.task)
    if len(others) >= _OPEN or sum(each.state == "searching" for each in others) >= _SEARCHES:
        return
    change = Change(
        new_id("c"), repo.name, "inquiry", f"refs/keyrun/culprit/{branch}", None, branch, "", "protected", "main",
        time.time(), target=branch, accounts=(Account("project", repo.name),), is_prepared=True, tested=bad,
    )  # fmt: skip
    # Where the task is known to fail for another reason too, only a test can tell the two apart.
    test = tests[0] if tests and any(each.task == task for each in others) else None
    request = Request("breakage", arguments={"test": test}, then=("verify", f"{repo.name} {branch}"))
    search = preflights.start(hub, change, "culprit", [task], request)
    about = task, tuple(tests), failure, run.id, good, bad, blocks
    BREAKAGES.insert(hub.db, Breakage(new_id("b"), repo.name, branch, *about, search.id, time.time()))


def _conclude(hub: Hub, breakage: Breakage, search: RunRow) -> None:
    if search.answer:
        found = revive(Finding, search.answer)
    elif search.error:
        found = Finding(
            "machine" if search.error.code in ("machine", "git_failed") else "unexplained", search.error.message
        )
    else:
        found = Finding("unexplained", "its search was canceled")
    with hub.db.transaction():
        culprit = _culprit(hub, breakage, found.culprit, found.subject) if found.culprit else None
        stays = breakage.blocks and found.state in ("found", "unexplained")
        BREAKAGES.update(
            hub.db, breakage.id, state=found.state, why=found.why, culprit=culprit, tests=found.tests or breakage.tests,
            closed_at=breakage.closed_at or (None if stays else time.time()),
        )  # fmt: skip
        if found.state == "unexplained" and breakage.blocks and not breakage.closed_at:
            why = f"{breakage.task}: {found.why}"
            stalls.alert(hub, breakage.repository, breakage.branch, breakage.id, why, described(breakage.failure))


def _culprit(hub: Hub, breakage: Breakage, commit: GitId, subject: str) -> str:
    condition = "repository = ? AND branch = ? AND commit_id = ?"
    if not (culprit := CULPRITS.first(hub.db, condition, breakage.repository, breakage.branch, commit)):
        culprit = Culprit(new_id("k"), breakage.repository, breakage.branch, commit, subject, time.time())
        CULPRITS.insert(hub.db, culprit)
    elif breakage.blocks and culprit.state == "kept" and culprit.reverted_at is None:
        CULPRITS.update(hub.db, culprit.id, state="found")
    hub.wakes.wake("revert", culprit.id)
    return culprit.id
