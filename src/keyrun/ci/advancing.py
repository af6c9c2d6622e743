"""Taking a run as far as it can go now, with the same driver as a run on one machine."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from keyrun.ci import holdings, jobs
from keyrun.ci.backlog import Waiting
from keyrun.ci.endings import end_run, run_error, wake_report
from keyrun.ci.holds import refresh_holds
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, REPOS, RUNS, Change, RunRow
from keyrun.ci.session import ServedSession, open_session
from keyrun.ci.versions import release_replaced
from keyrun.local.lookup import Lookup
from keyrun.local.recorded import Recorded
from keyrun.local.selection import Selected
from keyrun.model.errors import Canceled, KeyrunError, MachineError
from keyrun.model.ids import Digest, Key
from keyrun.model.results import UNFINISHED, Result, TaskRun, count
from keyrun.model.task import Task
from keyrun.store.blobs import BadBlob

_TRIES = 5
_MAX_NOTES = 50
_WITHDRAWN = "SELECT id FROM executions WHERE executions.id = execution AND (evicted = 1 OR revoked IS NOT NULL)"

_log = logging.getLogger(__name__)


def advance(hub: Hub, run_id: str) -> None:
    run = RUNS.get(hub.db, run_id)
    change, repo = CHANGES.get(hub.db, run.change), REPOS.get(hub.db, run.repository)
    if run.status not in UNFINISHED or change.awaits_approval:
        return
    with ended_by_errors(hub, run, "run"), open_session(hub, repo, change, run) as session:
        Mirror(hub, repo).ensure(change)
        _forget_withdrawn(hub, run)
        _drive(hub, session, change, run)
    if not run.is_planned:
        with hub.db.transaction():
            RUNS.update(hub.db, run.id, is_planned=True)
            release_replaced(hub, change)


@contextmanager
def ended_by_errors(hub: Hub, run: RunRow, kind: str) -> Iterator[None]:
    """What may pass is raised a few times first, which has the run tried again later."""
    try:
        yield
    except Canceled:
        pass
    except Exception as error:
        failures = hub.db.value("SELECT failures FROM wakes WHERE kind = ? AND subject = ?", kind, run.id) or 0
        is_lasting = isinstance(error, KeyrunError) and (error.exit_status == 2 or error.code in ("machine", "limit"))
        if not is_lasting and failures < _TRIES:
            raise
        if not isinstance(error, KeyrunError):
            _log.exception("a run failed", extra={"run": run.id})
            error = MachineError("internal", f"the server failed: {type(error).__name__}", "Its log has the details.")
        with hub.db.transaction():
            end_run(hub, run, "FAILED", error=run_error(error))


def _drive(hub: Hub, session: ServedSession, change: Change, run: RunRow) -> None:
    selected = Selected(session, run.targets, change.tested, change.base)
    driver = _Served(hub, selected, session, run)
    tasks, is_over = [], True
    try:
        tasks = driver.drive()
        with hub.db.transaction():
            jobs.drop_wants(hub, run.id, "purpose = 'task'")
        session.orders.purpose = "aside"
        # A budget must not hide a verdict that is known.
        tasks = driver.blamed(tasks, may_run=run.request.diagnose and not (run.status == "HELD" and driver.was_over))
    except Waiting:
        is_over = False
    fields: dict[str, Any] = {
        "tree": selected.project.tree,
        "notes": list(dict.fromkeys(session.notes.warnings))[:_MAX_NOTES],
    }
    with hub.db.transaction():
        session.orders.check_not_canceled()
        if not is_over:
            counts = count(driver.ended) | {"tasks": len(selected.tasks)}
            RUNS.update(hub.db, run.id, counts=counts, remaining=driver.remaining(), **fields)
            refresh_holds(hub, run.id)
            if counts["failed"] > (run.counts or {}).get("failed", 0):
                wake_report(hub, change)
        elif hub.db.value(f"SELECT 1 FROM run_tasks WHERE run = ? AND EXISTS ({_WITHDRAWN})", run.number):
            jobs.wake_run(hub, run)
        else:
            has_passed = all(task.status == "PASSED" for task in tasks)
            end_run(hub, run, "PASSED" if has_passed else "FAILED", counts=count(tasks), **fields)


def _forget_withdrawn(hub: Hub, run: RunRow) -> None:
    """Tasks whose executions have been revoked or lost since are done again."""
    if run.is_planned or hub.db.value("SELECT 1 FROM run_tasks WHERE run = ? LIMIT 1", run.number):
        with hub.db.transaction():
            hub.db.execute(f"DELETE FROM run_tasks WHERE run = ? AND EXISTS ({_WITHDRAWN})", (run.number,))
            jobs.drop_wants(hub, run.id, f"EXISTS (SELECT 1 FROM jobs WHERE jobs.id = job AND EXISTS ({_WITHDRAWN}))")


class _WantedLookup(Lookup):
    """A task that has asked for a job takes that job's outcome, so that it does not pass for a hit."""

    def __init__(self, selected: Selected, session: ServedSession, run: RunRow) -> None:
        super().__init__(
            selected.project, selected.targets if run.request.rerun else frozenset(), selected.passes_at_base
        )
        self._orders = session.orders

    def results(self, keyed: Sequence[tuple[Task, Key]]) -> dict[str, Result]:
        wants = self._orders.wants
        return super().results([(task, key) for task, key in keyed if (task.name, key, "task") not in wants])


class _Served(Recorded):
    def __init__(self, hub: Hub, selected: Selected, session: ServedSession, run: RunRow) -> None:
        lookup = _WantedLookup(selected, session, run)
        super().__init__(selected, lookup, run.record, None, fail_fast=run.request.fail_fast)
        self._hub = hub
        self._orders = session.orders
        self._saved = session.store.history.tasks(run.record)
        self._ended = dict(self._saved)
        self.was_over = self._saved.keys() >= selected.tasks.keys()

    @property
    def ended(self) -> list[TaskRun]:
        return list(self._ended.values())

    def remaining(self) -> int:
        return sum(
            self._orders.estimate(name, task.recipe) for name, task in self._tasks.items() if name not in self._ended
        )

    def _grow(self, emitter: Task, outputs: Digest) -> dict[str, Task]:
        try:
            return super()._grow(emitter, outputs)
        except BadBlob:
            holdings.withdraw_if_lost(self._hub, self._orders.run.repository, outputs)
            raise

    def _save(self, tasks: list[TaskRun]) -> None:
        if not (new := [task for task in tasks if self._saved.get(task.task) != task]):
            return
        with self._hub.db.transaction():
            self._orders.check_not_canceled()
            super()._save(new)
            for task in new:
                self._saved[task.task] = task
                if task.key and (task.task, task.key, "task") in self._orders.wants:
                    self._orders.drop(task.task, task.key, "task")
