"""A driver whose tasks go into a run's history."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from keyrun.local.driver import Driver
from keyrun.local.lookup import Lookup
from keyrun.local.selection import Selected
from keyrun.model.errors import Canceled
from keyrun.model.ids import Digest
from keyrun.model.results import Blame, TaskRun
from keyrun.model.task import Task
from keyrun.store.history import RunRecord

if TYPE_CHECKING:
    from keyrun.diagnose.quarantine import Quarantine


class Recorded(Driver):
    def __init__(
        self, selected: Selected, lookup: Lookup, record: RunRecord, jobs: int | None, *, fail_fast: bool
    ) -> None:
        project = selected.project
        super().__init__(project, selected.tasks, lookup, project.session.observer, jobs)
        self.record = record
        self._selected = selected
        self._fail_fast = fail_fast
        self._latest = lookup.latest
        self._quarantine = project.quarantine if project.has_quarantine else None
        self._planned_at = time.time()
        self._emitters: dict[str, str] = {}

    def save_graph(self) -> None:
        graph = {name: task.deps for name, task in self._tasks.items()}
        graph |= {name: tuple(dict.fromkeys((*graph[name], emitter))) for name, emitter in self._emitters.items()}
        with self._session.store.db.transaction():
            self._session.store.history.set_graph(self.record, graph, self._planned_at)

    def blamed(self, tasks: list[TaskRun], *, may_run: bool) -> list[TaskRun]:
        if not (failed := [task for task in tasks if task.failure_kind and task.verdict != "machine"]):
            return tasks
        from keyrun.local.blame import blame

        store, by_name = self._session.store, {task.task: task for task in tasks}
        found: list[tuple[TaskRun, Blame]] = []
        self._session.resume()
        with suppress(Canceled):
            found.extend(blame(self._selected, failed, self._jobs, may_run=may_run))
        with store.db.transaction():
            for task, blamed in found:
                by_name[task.task] = task
                store.history.add_tasks(self.record, [task])
                store.history.set_blame(self.record, task.task, blamed)
        return list(by_name.values())

    def _grow(self, emitter: Task, outputs: Digest) -> dict[str, Task]:
        new = self._selected.grow(emitter, outputs)
        self._emitters |= {name: emitter.name for name in new if name not in self._project.definitions.tasks}
        self._grown()
        return new

    def _grown(self) -> None:
        self.save_graph()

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
        with store.db.transaction():
            store.history.add_tasks(self.record, tasks)
            store.history.set_latest(self._session.checkout, judged)
