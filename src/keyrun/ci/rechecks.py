"""When a target moves: a new run for the pull requests whose tasks both it and they have changed, and for no others."""

import time
from collections.abc import Mapping

from keyrun.ci.gate import required_checks
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Fetching, Mirror
from keyrun.ci.rows import CHANGES, Change, Repo, RunRow
from keyrun.ci.runs import latest_runs, targets_of
from keyrun.ci.session import open_session
from keyrun.ci.sources import tested_repo
from keyrun.ci.verified.breakages import is_being_mended
from keyrun.ci.versions import start_over
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, MachineError, UsageError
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


def recheck(hub: Hub, subject: str) -> float | None:
    name, branch = subject.split(" ", 1)
    repo, since = tested_repo(hub, name), time.time() - _IDLE_S
    known = hub.db.value("SELECT commit_id FROM branches WHERE repository = ? AND name = ?", name, branch)
    # A target that is about to be mended would only spread its failure.
    if not (repo and repo.automation.rechecks and known) or is_being_mended(hub, name, branch):
        return None
    if not CHANGES.first(hub.db, _DUE, name, branch, known, since):
        return None
    mirror = Mirror(hub, repo, is_patient=False)
    if not (head := mirror.fetch_branches().get(branch)):
        return None
    at_head: dict[tuple[str, ...], Prints] = {}
    for change in CHANGES.select(hub.db, _DUE, name, branch, head, since):
        if hub.stopping.is_set():
            return 1
        is_stale = _is_stale(hub, repo, mirror, change, head, at_head)
        with hub.db.transaction():
            CHANGES.update(hub.db, change.id, compared_with=head)
            if is_stale:
                start_over(hub, change, keeps_approval=True)
    return None


def _is_stale(
    hub: Hub, repo: Repo, mirror: Mirror, change: Change, head: GitId, at_head: dict[tuple[str, ...], Prints]
) -> bool:
    runs = [run for run in latest_runs(hub, change) if run.request.kind == "check"]
    if not change.commit_id or any(run.status == "CANCELED" for run in runs):
        return False
    try:
        mirror.ensure(change)
        mirror.fetch_commit(change.commit_id, change.ref)
        merged = mirror.merged(change.commit_id, head)
    except UsageError:  # a conflict, which is news unless it had one
        return change.tested is not None
    except Fetching:
        raise
    except MachineError:  # such as a commit that is gone, which must not hold the others up
        return False
    if change.tested is None:
        return True
    with open_session(hub, repo, change) as session:
        session.loader.keeps = False
        targets = tuple(targets_of(hub, change))
        try:
            if targets not in at_head:
                at_head[targets] = _prints(session, head, targets)[0]
            required = required_checks(Project.at(session, head).definitions, change.target or "")
        except DefinitionError:  # the target's own fault
            return False
        try:
            before = _prints(session, change.tested, targets)[0]
        except DefinitionError:
            before = None
        try:
            now, has_emitter = _prints(session, merged, targets)
        except DefinitionError:
            return before is not None
    if before is None or has_emitter or not set(required) <= set(change.required):
        return True
    failed = _failed(hub, runs)
    changed = (task for task in now.keys() | failed if now.get(task) != before.get(task))
    return any(task in failed or now[task] != at_head[targets].get(task) for task in changed)


def _prints(session: Session, commit: GitId, targets: tuple[str, ...]) -> tuple[Prints, bool]:
    """With whether any of the tasks emits others, whose inputs are in no fingerprint."""
    project = Project.at(session, commit)
    always, if_affected, _ = graph.resolve_targets(project.definitions, targets)
    tasks = graph.with_dependencies(project.definitions.tasks, always | if_affected)
    project.prepare(tasks.values(), UnsolvedResolver(session.store.results, session.solve))
    return project.fingerprints(tasks), any(task.recipe.emits for task in tasks.values())


def _failed(hub: Hub, runs: list[RunRow]) -> set[str]:
    query = "SELECT task FROM run_tasks WHERE run = ? AND status = 'FAILED'"
    return {task for run in runs for task in hub.db.column(query, run.number)}
