"""A ref's versions: a new one replaces the old, and takes over the work that both want."""

import time

from keyrun.ci import jobs
from keyrun.ci.endings import end_run, wake_report
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, IS_UNFINISHED, RUNS, Change, new_id


def current(hub: Hub, repository: str, ref: str) -> Change | None:
    return CHANGES.first(hub.db, "repository = ? AND ref = ? AND is_current = 1", repository, ref)


def latest(hub: Hub, repository: str, ref: str) -> Change | None:
    """Also of a pull request that has been closed."""
    return CHANGES.first(hub.db, "repository = ? AND ref = ? ORDER BY number DESC", repository, ref)


def begin(hub: Hub, change: Change, *, delay_s: float = 0) -> None:
    """In a transaction."""
    for ref in _refs(change):
        old = current(hub, change.repository, ref)
        if old and (ref == change.ref or _gives_way(old, change)):
            _retire(hub, old, keeps_jobs=True)
    CHANGES.insert(hub.db, change)
    hub.wakes.wake("change", change.id, change.lane, delay_s=delay_s)
    # Whatever an earlier change had earned for this commit no longer stands.
    if hub.db.value(
        "SELECT 1 FROM reports WHERE repository = ? AND commit_id = ?", change.repository, change.commit_id
    ):
        wake_report(hub, change)


def start_over(hub: Hub, change: Change, *, keeps_approval: bool = False) -> None:
    """In a transaction."""
    if CHANGES.get(hub.db, change.id).is_current:
        anew = change._replace(id=new_id("c"), is_prepared=False, created_at=time.time(), compared_with=None)
        begin(hub, anew if keeps_approval else anew._replace(approved_by=None))


def close_ref(hub: Hub, repository: str, ref: str) -> None:
    """In a transaction."""
    if old := current(hub, repository, ref):
        _retire(hub, old, keeps_jobs=False)
        _let_go(hub, old)


def release_replaced(hub: Hub, change: Change) -> None:
    """In a transaction. Once each of its runs has asked for its jobs, those that only older versions wanted end."""
    unplanned = "SELECT 1 FROM runs WHERE change = ? AND status = 'QUEUED' AND is_planned = 0"
    if change.is_reported and CHANGES.get(hub.db, change.id).is_current and not hub.db.value(unplanned, change.id):
        _let_go(hub, change)


def _gives_way(old: Change, pull: Change) -> bool:
    """A branch's own run goes on when a pull request is opened for the same commit. An agent's may not have begun."""
    is_awaiting = old.lane == "agents" and not old.is_prepared
    return old.kind == "branch" and (old.commit_id != pull.commit_id or is_awaiting)


def _retire(hub: Hub, old: Change, *, keeps_jobs: bool) -> None:
    CHANGES.update(hub.db, old.id, is_current=False)
    if old.kind != "protected":  # a verification that has begun may still move the verified branch
        for run in RUNS.select(hub.db, f"change = ? AND {IS_UNFINISHED}", old.id):
            end_run(hub, run, "CANCELED", keeps_jobs=keeps_jobs)
        wake_report(hub, old)


def _let_go(hub: Hub, change: Change) -> None:
    query = """SELECT runs.id FROM runs JOIN changes ON changes.id = runs.change
               WHERE changes.repository = ? AND ref = ? AND status = 'CANCELED'
               AND EXISTS (SELECT 1 FROM wants WHERE run = runs.id)"""
    for ref in _refs(change):
        for run in hub.db.column(query, change.repository, ref):
            jobs.drop_wants(hub, run)


def _refs(change: Change) -> list[str]:
    has_branch_here = change.kind == "pull_request" and change.tier == "shared"
    return [change.ref, f"refs/heads/{change.branch}"] if has_branch_here else [change.ref]
