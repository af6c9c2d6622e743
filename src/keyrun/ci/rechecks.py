"""When a target moves: a new run for the pull requests whose tasks both it and they have changed, and for no others."""

import logging
import time
from collections.abc import Mapping

from keyrun.ci import policy
from keyrun.ci.gate import required_checks
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Fetching, Mirror
from keyrun.ci.rows import CHANGES, Change, Repo, RunRow
from keyrun.ci.runs import latest_runs, targets_of
from keyrun.ci.session import open_session
from keyrun.ci.sources import known_branches, tested_repo
from keyrun.ci.verified import proof
from keyrun.ci.verified.breakages import is_being_mended
from keyrun.ci.versions import start_over
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, KeyrunError, UsageError
from keyrun.model.ids import Fingerprint, GitId
from keyrun.plan import graph
from keyrun.toolchains.resolve import UnsolvedResolver

_IDLE_S = 7 * 24 * 3600
_DUE = """repository = ? AND kind = 'pull_request' AND is_current = 1 AND is_prepared = 1 AND target = ?
    AND coalesce(compared_with, base, '') != ?
    AND NOT EXISTS (SELECT 1 FROM runs WHERE change = changes.id AND status IN ('QUEUED', 'RUNNING', 'HELD'))
    AND NOT EXISTS (SELECT 1 FROM changes older WHERE older.repository = changes.repository AND older.ref = changes.ref
                    AND older.commit_id = changes.commit_id AND older.created_at < ?)"""

Prints = Mapping[str, Fingerprint]

_log = logging.getLogger(__name__)


def recheck(hub: Hub, subject: str) -> float | None:
    name, branch = subject.split(" ", 1)
    if (
        not (repo := tested_repo(hub, name))
        or not repo.automation.rechecks
        or not (head := _settled(hub, repo, branch))
    ):
        return None
    # A target that is about to be mended would only spread its failure. One revert may wait for another, though.
    condition = _DUE + " AND branch LIKE 'keyrun/revert-%'" * is_being_mended(hub, repo, branch)
    if not (due := CHANGES.select(hub.db, condition, name, branch, head, time.time() - _IDLE_S)):
        return None
    (mirror := Mirror(hub, repo, is_patient=False)).fetch_branches()
    at_head: dict[tuple[str, ...], Prints] = {}
    for change in due if mirror.has(head) else ():
        if hub.stopping.is_set():
            return 1
        try:
            is_stale = _is_stale(hub, repo, mirror, change, head, at_head)
        except Fetching:
            raise
        except KeyrunError as error:  # such as a commit that is gone, which must not hold the others up
            is_stale = False
            _log.warning(f"it cannot be compared with its target: {error.message}", extra={"change": change.id})
        with hub.db.transaction():
            CHANGES.update(hub.db, change.id, compared_with=head)
            if is_stale:
                start_over(hub, change, keeps_approval=True)
    return None


def _settled(hub: Hub, repo: Repo, branch: str) -> GitId | None:
    """Of a protected branch, the newest commit that has its verdict."""
    if policy.is_protected(repo, branch):
        return next((change.commit_id for change, _ in proof.judged(hub, repo.name, branch)), None)
    return known_branches(hub, repo.name).get(branch)


def _is_stale(
    hub: Hub, repo: Repo, mirror: Mirror, change: Change, head: GitId, at_head: dict[tuple[str, ...], Prints]
) -> bool:
    runs = [run for run in latest_runs(hub, change) if run.request.kind == "check"]
    if not change.commit_id or any(run.status == "CANCELED" for run in runs):
        return False
    mirror.ensure(change)
    if change.base and mirror.is_ancestor(head, change.base):
        return False
    mirror.fetch_commit(change.commit_id, change.ref)
    try:
        merged = mirror.merged(change.commit_id, head)
    except UsageError:  # a conflict, which is news unless it had one
        return change.tested is not None
    if change.tested is None:  # whose base does not say what it conflicted with
        return not _conflicts_now(mirror, change)
    with open_session(hub, repo, change) as session:
        session.loader.keeps = False
        session.trusted.add(head)
        targets, was_broken = (
            tuple(targets_of(hub, change)),
            any(run.error and run.error.exit_status == 2 for run in runs),
        )
        try:
            if targets not in at_head:
                at_head[targets] = _prints(session, head, targets)[0]
            required = required_checks(Project.at(session, head).definitions, change.target or "")
        except DefinitionError:  # the target's own fault
            return False
        try:
            now, has_emitter = _prints(session, merged, targets)
        except DefinitionError:
            return not was_broken
        if was_broken or has_emitter or not set(required) <= set(change.required):
            return True
        own = _failed(hub, runs) | {task for task in now if now[task] != at_head[targets].get(task)}
        before = _prints(session, change.tested, targets, own)[0]
    return any(now.get(task) != before.get(task) for task in own)


def _conflicts_now(mirror: Mirror, change: Change) -> bool:
    try:
        assert change.commit_id
        mirror.merged(change.commit_id, mirror.repository.commit(f"refs/heads/{change.target}"))
    except UsageError:
        return True
    return False


def _prints(
    session: Session, commit: GitId, targets: tuple[str, ...], among: set[str] | None = None
) -> tuple[Prints, bool]:
    """With whether any of the tasks emits others, whose inputs are in no fingerprint."""
    project = Project.at(session, commit)
    always, if_affected, _ = graph.resolve_targets(project.definitions, targets)
    tasks = graph.with_dependencies(project.definitions.tasks, always | if_affected)
    tasks = tasks if among is None else graph.with_dependencies(tasks, among)
    project.prepare(tasks.values(), UnsolvedResolver(session.store.results, session.solve))
    project.check_inputs(tasks.values())
    return project.fingerprints(tasks), any(task.recipe.emits for task in tasks.values())


def _failed(hub: Hub, runs: list[RunRow]) -> set[str]:
    query = "SELECT task FROM run_tasks WHERE run = ? AND status = 'FAILED'"
    return {task for run in runs for task in hub.db.column(query, run.number)}
