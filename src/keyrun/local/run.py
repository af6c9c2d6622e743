"""`keyrun run`: reuse what the store has, execute the rest, and record it all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keyrun.db.connection import transaction
from keyrun.local.driver import Driver
from keyrun.local.interrupts import signals_cancel
from keyrun.local.lookup import Lookup
from keyrun.local.selection import Selected
from keyrun.local.session import Session
from keyrun.model.errors import Canceled, KeyrunError
from keyrun.model.ids import Digest, GitId
from keyrun.model.results import Status, TaskRun, count
from keyrun.model.task import Task

if TYPE_CHECKING:
    from keyrun.diagnose.quarantine import Quarantine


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
        if self.status == "FAILED":
            return 1 if any(task.status == "FAILED" and task.verdict != "machine" for task in self.tasks) else 3
        return 130 if self.status == "CANCELED" else 0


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
    driver = _Recorded(selected, targets, jobs, fail_fast, rerun)
    session.observer.began(driver.record.id)
    with signals_cancel(session):
        try:
            tasks = driver.drive()
            if not session.interrupted.is_set():
                tasks = driver.blamed(tasks, may_run=diagnose)
        except KeyrunError:
            store.history.end(session.checkout, driver.record, "FAILED", {})
            raise
        status: Status = "PASSED"
        if any(task.status != "PASSED" for task in tasks):
            status = "CANCELED" if session.interrupted.is_set() else "FAILED"
        counts = count(tasks)
        with transaction(store.db):
            store.history.end(session.checkout, driver.record, status, counts)
    size = store.estimate_size()
    if not session.interrupted.is_set() and (size is None or size > store.settings.store_size):
        from keyrun.store.eviction import evict

        # Going a little below the bound spares the next runs the same work.
        evict(store, store.settings.store_size * 9 // 10, keep_own=True)
    return Run(driver.record.id, status, counts, tasks, project.commit, project.tree, selected.notes)


class _Recorded(Driver):
    def __init__(
        self, selected: Selected, targets: Sequence[str], jobs: int | None, fail_fast: bool, rerun: bool
    ) -> None:
        project, session = selected.project, selected.project.session
        lookup = Lookup(project, selected.targets if rerun else frozenset(), selected.passes_at_base)
        super().__init__(project, selected.tasks, lookup, session.observer, jobs)
        self._selected = selected
        self._fail_fast = fail_fast
        self._latest = lookup.latest
        self._quarantine = project.quarantine if project.has_quarantine else None
        self.record = session.store.history.begin(
            session.checkout, session.store.session, project.commit, project.tree, targets
        )

    def blamed(self, tasks: list[TaskRun], *, may_run: bool) -> list[TaskRun]:
        if not (failed := [task for task in tasks if task.failure_kind and task.verdict != "machine"]):
            return tasks
        from keyrun.local.blame import blame

        store, by_name = self._session.store, {task.task: task for task in tasks}
        self._session.resume()
        with suppress(Canceled):
            for task, blamed in blame(self._selected, failed, self._jobs, may_run=may_run):
                by_name[task.task] = task
                with transaction(store.db):
                    store.history.add_tasks(self.record, [task])
                    store.history.set_blame(self.record, task.task, blamed)
        return list(by_name.values())

    def _grow(self, emitter: Task, outputs: Digest) -> dict[str, Task]:
        return self._selected.grow(emitter, outputs)

    def _quarantine_for(self, name: str) -> "Quarantine | None":
        return self._quarantine

    def _announce(self, task: TaskRun, log_tail: bytes) -> None:
        super()._announce(task, log_tail if task.status == "FAILED" else b"")
        if self._fail_fast and task.status == "FAILED":
            self._session.cancel.set()

    def _save(self, tasks: list[TaskRun]) -> None:
        if not tasks:
            return
        judged = [
            task
            for task in tasks
            if task.verdict in ("passed", "flaky", "code")
            and (task.source != "hit" or self._latest.get(task.task, ())[:2] != (task.key, False))
        ]
        store = self._session.store
        with transaction(store.db):
            store.history.add_tasks(self.record, tasks)
            store.history.set_latest(self._session.checkout, judged)
