"""`keyrun run`: reuse what the store has, execute the rest, and record it all."""

from collections.abc import Sequence
from dataclasses import dataclass

from keyrun.local.interrupts import signals_cancel
from keyrun.local.lookup import Lookup
from keyrun.local.recorded import Recorded
from keyrun.local.selection import Selected
from keyrun.local.session import Session
from keyrun.model.errors import KeyrunError
from keyrun.model.ids import GitId
from keyrun.model.results import Status, TaskRun, count, exit_status


@dataclass(frozen=True)
class Run:
    run: str
    status: Status
    counts: dict[str, int]
    tasks: list[TaskRun]
    commit: GitId | None
    tree: GitId
    notes: list[str]

    @property
    def exit_status(self) -> int:
        return exit_status(self.status, self.tasks)


def run(
    session: Session,
    targets: Sequence[str],
    *,
    rev: str | None,
    base: str | None,
    jobs: int | None,
    fail_fast: bool,
    rerun: bool,
    diagnose: bool,
) -> Run:
    selected = Selected(session, targets, rev, base)
    project, store = selected.project, session.store
    if project.has_quarantine:
        _ = project.quarantine  # a broken file must not leave a run behind
    lookup = Lookup(project, selected.targets if rerun else frozenset(), selected.keys_at_base)
    record = store.history.begin(session.checkout, store.session, project.commit, project.tree, targets)
    driver = Recorded(selected, lookup, record, jobs, fail_fast=fail_fast)
    driver.save_graph()
    session.observer.began(record.id)
    with signals_cancel(session):
        try:
            tasks = driver.drive()
            if not session.interrupted.is_set():
                tasks = driver.blamed(tasks, may_run=diagnose)
        except KeyrunError:
            store.history.end(record, "FAILED", {})
            raise
        status: Status = "PASSED"
        if any(task.status != "PASSED" for task in tasks):
            status = "CANCELED" if session.interrupted.is_set() else "FAILED"
        counts = count(tasks)
        with store.db.transaction():
            store.history.end(record, status, counts)
            store.history.forget_old(session.checkout)
    if session.interrupted.is_set():
        store.estimate_size()
    else:
        store.keep_within_bound()
    return Run(record.id, status, counts, tasks, project.commit, project.tree, selected.notes)
