"""Taking a run as far as it can go now, with the same driver as a run on one machine."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from keyrun.ci import holdings, jobs
from keyrun.ci.backlog import NOT_UNASKED, Waiting
from keyrun.ci.emitted_gate import dropped_emitted_tasks
from keyrun.ci.endings import end_run, hold_for_approval, run_error, wake_report
from keyrun.ci.gate import dropping
from keyrun.ci.holds import refresh_holds
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, JOBS, REPOS, RUNS, Change, Outcome, RunRow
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
_LARGE, _STAYING_S, _SHOWING_S = 100, 10, 1
_WITHDRAWN = "SELECT id FROM executions WHERE executions.id = execution AND (evicted = 1 OR revoked IS NOT NULL)"

_log = logging.getLogger(__name__)


def advance(hub: Hub, run_id: str) -> None:
    run = RUNS.get(hub.db, run_id)
    change, repo = CHANGES.get(hub.db, run.change), REPOS.get(hub.db, run.repository)
    if run.status not in UNFINISHED or (run.held and run.held.reason == "approval"):
        return
    with ended_by_errors(hub, run, "run"), open_session(hub, repo, change, run) as session:
        Mirror(hub, repo, is_patient=False).ensure(change)
        _forget_withdrawn(hub, run)
        _drive(hub, session, change, run)
    if not run.is_planned:
        _note_planned(hub, run, change)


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
        if not is_lasting and (failures < _TRIES or getattr(error, "retry_after_s", None)):
            raise
        if not isinstance(error, KeyrunError):
            _log.exception("a run failed", extra={"run": run.id})
            error = MachineError("internal", f"the server failed: {type(error).__name__}", "Its log has the details.")
        with hub.db.transaction():
            end_run(hub, run, "FAILED", error=run_error(error))


def _drive(hub: Hub, session: ServedSession, change: Change, run: RunRow) -> None:
    affected = session.shared.affected
    selected = Selected(session, run.targets, change.tested, change.base, affected.get(run.id))
    driver, dropped = _Served(hub, selected, session, run), []
    try:
        with ExitStack() as seat:
            session.orders.stays = partial(driver.stays, seat)
            tasks = driver.drive()
        with hub.db.transaction():
            jobs.drop_wants(hub, run.id, "purpose = 'task'")
        session.orders.purpose, session.orders.stays = "aside", bool
        # A budget must not hide a verdict that is known.
        tasks = driver.blamed(tasks, may_run=run.request.diagnose and not (run.status == "HELD" and driver.was_over))
        has_passed = all(task.status == "PASSED" for task in tasks)
        if has_passed and change.is_gated and not change.approved_by and run.check_name in change.required:
            dropped = dropped_emitted_tasks(selected, run.targets)
    except Waiting:
        driver.show_progress()
        if not any(task.recipe.emits for task in selected.tasks.values()):  # what is emitted may need any task
            affected[run.id] = selected.affected
        return
    affected.pop(run.id, None)
    with hub.db.transaction():
        if hub.db.value(f"SELECT 1 FROM run_tasks WHERE run = ? AND EXISTS ({_WITHDRAWN})", run.number):
            jobs.wake_run(hub, run)
        elif dropped:
            driver.show_progress()
            hold_for_approval(hub, run, list(map(dropping, dropped)))
        else:
            driver.save_graph()
            end_run(hub, run, "PASSED" if has_passed else "FAILED", counts=count(tasks), **driver.described())


def _note_planned(hub: Hub, run: RunRow, change: Change) -> None:
    with hub.db.transaction():
        RUNS.update(hub.db, run.id, is_planned=True)
        release_replaced(hub, change)


def _forget_withdrawn(hub: Hub, run: RunRow) -> None:
    """Tasks whose executions have been revoked or lost since are done again, unless they are open."""
    if run.is_planned or hub.db.value("SELECT 1 FROM run_tasks WHERE run = ? LIMIT 1", run.number):
        with hub.db.transaction():
            why = f"its result has been revoked or lost; {NOT_UNASKED}"
            opened = f"is_open = 1 AND state = 'done' AND EXISTS ({_WITHDRAWN})"
            for job in JOBS.select(hub.db, f"id IN (SELECT job FROM wants WHERE run = ?) AND {opened}", run.id):
                JOBS.update(hub.db, job.id, execution=None, outcome=Outcome(failure=why))
            hub.db.execute(
                f"""UPDATE run_tasks SET status = 'FAILED', verdict = 'machine', failure_kind = 'MACHINE', message = ?,
                        execution = NULL, outputs = NULL
                    WHERE run = ? AND EXISTS (SELECT 1 FROM jobs WHERE execution = run_tasks.execution AND {opened})""",
                (why, run.number),
            )
            hub.db.execute(f"DELETE FROM run_tasks WHERE run = ? AND EXISTS ({_WITHDRAWN})", (run.number,))
            jobs.drop_wants(hub, run.id, f"EXISTS (SELECT 1 FROM jobs WHERE jobs.id = job AND EXISTS ({_WITHDRAWN}))")


class _WantedLookup(Lookup):
    """A task that has asked for a job takes that job's outcome, so that it does not pass for a hit."""

    def __init__(self, selected: Selected, session: ServedSession, run: RunRow) -> None:
        afresh = selected.targets if run.request.rerun else frozenset[str]()
        super().__init__(
            selected.project, afresh if run.request.rebuilds is None else selected.tasks.keys(), selected.keys_at_base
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
        self._notes = session.notes
        self._failures_shown = (run.counts or {}).get("failed", 0)
        self._tasks_shown = (run.counts or {}).get("tasks")
        self._shown_at = self._saved_at = 0.0
        self._is_seated = self._has_new_failure = False

    def described(self) -> dict[str, Any]:
        notes = dict.fromkeys([*self._orders.run.notes, *self._notes.warnings])  # a replay looks at fewer tasks
        return {"tree": self._project.tree, "notes": list(notes)[:_MAX_NOTES]}

    def show_progress(self) -> None:
        hub, orders = self._hub, self._orders
        counts = count(list(self._ended.values())) | {"tasks": len(self._tasks)}
        left = sum(orders.estimate(name, task.recipe) for name, task in self._tasks.items() if name not in self._ended)
        with hub.db.transaction():
            orders.check_not_canceled()
            RUNS.update(hub.db, orders.run.id, counts=counts, remaining=left, **self.described())
            if counts["tasks"] != self._tasks_shown:
                self.save_graph()
                self._tasks_shown = counts["tasks"]
            refresh_holds(hub, orders.run.id)
            if counts["failed"] > self._failures_shown:
                wake_report(hub, orders.change)
            if not (orders.run.is_planned or self._shown_at):
                _note_planned(hub, orders.run, orders.change)
        self._shown_at, self._failures_shown = time.monotonic(), counts["failed"]
        self._has_new_failure = False

    def stays(self, seat: ExitStack) -> bool:
        """A large run is dear to replay, so while its jobs end one after another, it waits for them in place."""
        if len(self._tasks) < _LARGE or time.monotonic() - self._saved_at > _STAYING_S:
            return False
        if not self._is_seated:
            if not self._hub.seats.acquire(blocking=False):
                return False
            self._is_seated = True
            seat.callback(self._hub.seats.release)
        if time.monotonic() - self._shown_at > _SHOWING_S or self._has_new_failure:
            self.show_progress()
        return True

    def _grow(self, emitter: Task, outputs: Digest) -> dict[str, Task]:
        try:
            return super()._grow(emitter, outputs)
        except BadBlob:
            holdings.withdraw_if_lost(self._hub, self._orders.run.repository, outputs)
            raise

    def _grown(self) -> None:
        """Each replay grows its graph anew, so that is saved only with its progress."""

    def _save(self, tasks: list[TaskRun]) -> None:
        if not (new := [task for task in tasks if self._saved.get(task.task) != task]):
            return
        with self._hub.db.transaction():
            self._orders.check_not_canceled()
            super()._save(new)
            for task in new:
                self._saved[task.task] = task
                self._has_new_failure |= task.status == "FAILED"
                if task.key and (task.task, task.key, "task") in self._orders.wants:
                    self._orders.drop(task.task, task.key, "task")
                    self._saved_at = time.monotonic()
