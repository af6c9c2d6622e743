"""Getting misses executed: by our own workers, or by whoever is already executing the same key."""

import queue
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from keyrun.db.connection import transaction
from keyrun.execute.executor import Executor, Work
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.tests import add_to_history
from keyrun.model.errors import Canceled, KeyrunError, MachineError
from keyrun.model.ids import Digest, Key
from keyrun.model.observer import Observer
from keyrun.model.results import Execution, Reason, Source, Status, TaskRun, reuse
from keyrun.model.task import Task
from keyrun.plan.scheduler import Queue, priorities
from keyrun.sandbox.capacity import machine_capacity
from keyrun.store.blobs import BadBlob
from keyrun.store.disk import as_machine_error
from keyrun.store.locks import FileLock

_POLL_S = 0.05
_TAIL_BYTES = 16 << 10
_MACHINE_PAUSES_S = (0.25, 1)
_PASSING_FAULTS = (
    "sandbox_failed",
    "host_out_of_memory",
    "toolchain_changed",
    "toolchain_unavailable",
    "image_unavailable",
)
"""Others, such as a file that was never fetched, need a person."""
_STATUSES: dict[str, Status] = {
    "passed": "PASSED",
    "flaky": "PASSED",
    "code": "FAILED",
    "machine": "FAILED",
    "canceled": "CANCELED",
}


@dataclass
class _Miss:
    task: Task
    key: Key
    work: Work
    reasons: tuple[Reason, ...]
    since: float = field(default_factory=time.time)
    claim: FileLock | None = None


class Ended(NamedTuple):
    task: TaskRun
    log_tail: bytes = b""
    lost_inputs: bool = False
    """It could not start, because a dependency's stored outputs turned out to be gone."""


class Misses:
    """All but the executions themselves happens on the caller's thread."""

    def __init__(
        self, project: Project, tasks: Mapping[str, Task], lookup: Lookup, observer: Observer, jobs: int | None
    ) -> None:
        self._project = project
        self._session = session = project.session
        self._store = store = session.store
        self._lookup = lookup
        self._observer = observer
        store.clear_dead_sessions()
        self._executor = Executor(store, session.sources, session.new_objects, session.observer, session.cancel)
        capacity = machine_capacity()
        capacity = capacity._replace(cpus=jobs or capacity.cpus)
        self._queue = Queue(capacity)
        self._workers = ThreadPoolExecutor(capacity.cpus, "task")
        records = store.tests.of_tasks(session.clone)
        chances = {name: record.recent_failures / (record.recent_runs + 1) for name, record in records.items()}
        chances |= {name: 1.0 for name, latest in lookup.latest.items() if latest.failed}
        durations = {name: latest.duration_s for name, latest in lookup.latest.items() if latest.duration_s}
        self._rank = partial(priorities, tasks, chances, durations)
        self._priorities = self._rank()
        self._misses: dict[str, _Miss] = {}
        self._running: set[str] = set()
        self._held: list[str] = []
        """Not yet queued, while a task that they come `after` is a miss too."""
        self._waiting: list[str] = []
        self._done: queue.SimpleQueue[tuple[str, Future[Execution]]] = queue.SimpleQueue()

    def add(self, task: Task, key: Key, outputs: Mapping[str, Digest]) -> None:
        if task.name not in self._priorities:  # it was emitted
            self._priorities = self._rank()
        self._project.write_generated(task)
        manifest = self._project.manifest(task, [outputs[dep] for dep in task.deps])
        work = Work(manifest, self._project.environment(task), task.kind, self._project.tree)
        self._misses[task.name] = _Miss(task, key, work, self._lookup.reasons(task, key, outputs))
        self._held.append(task.name)

    @property
    def is_busy(self) -> bool:
        return bool(self._running if self._session.cancel.is_set() else self._misses)

    def advance(self) -> Iterator[Ended]:
        """Starts what fits, then waits a moment for something to end."""
        if not self._session.cancel.is_set():
            self._queue_unheld()
            for name in [name for name in self._waiting if not self._store.is_claimed(self._misses[name].key)]:
                self._waiting.remove(name)
                self._queue.add(self._misses[name].task, self._priorities[name])
            while admitted := self._queue.admit():
                if ended := self._start(self._misses[admitted]):
                    yield ended
                    return
        with suppress(queue.Empty):
            yield self._finish(*self._done.get(timeout=_POLL_S))

    def unstarted(self) -> Iterator[TaskRun]:
        for miss in self._misses.values():
            yield TaskRun(miss.task.name, miss.task.kind, "CANCELED", None, miss.key, False, miss.reasons, "canceled")

    def close(self) -> None:
        if self._running:
            self._session.cancel.set()
        self._workers.shutdown()
        for miss in self._misses.values():
            if miss.claim:
                miss.claim.release()
        self._executor.close()
        self._store.keep_git_objects(self._session.new_objects, self._session.objects.structure_read())

    def _queue_unheld(self) -> None:
        # Only what is on its way holds others back, so tasks that name each other cannot wait for ever.
        held, self._held = sorted(self._held, key=lambda name: bool(self._misses[name].task.after)), []
        under_way = self._misses.keys() - set(held) if held else set()
        for name in held:
            if under_way.isdisjoint(self._misses[name].task.after):
                self._queue.add(self._misses[name].task, self._priorities[name])
                under_way.add(name)
            else:
                self._held.append(name)

    def _start(self, miss: _Miss) -> Ended | None:
        name = miss.task.name
        if self._lookup.may_reuse(miss.task):
            miss.claim = self._store.claim(miss.key)
            if miss.claim is None:
                self._queue.release(name)
                self._waiting.append(name)
                self._observer.waiting(name)
                return None
            if joined := self._join(miss):
                self._leave(miss)
                return joined
        self._running.add(name)
        self._session.can_repeat &= miss.task.recipe.level != "open"
        self._observer.started(name, miss.reasons)
        future = self._workers.submit(self._execute, miss)
        future.add_done_callback(lambda done: self._done.put((name, done)))
        return None

    def _execute(self, miss: _Miss) -> Execution:
        """On a worker's thread. An open task may have changed the world, so it is never run again unasked."""
        name, cancel = miss.task.name, self._session.cancel
        execute = partial(self._executor.execute, miss.work, partial(self._observer.test_failed, name))
        for pause_s in _MACHINE_PAUSES_S if miss.task.recipe.level != "open" else ():
            try:
                execution = execute()
                if execution.verdict != "machine":
                    return execution
                why = execution.message
            except MachineError as error:
                if error.code not in _PASSING_FAULTS:
                    raise
                why = error.message
            self._session.observer.warning(f'"{name}" will be tried again: {why}')
            if cancel.wait(pause_s):
                raise Canceled
        return execute()

    def _join(self, miss: _Miss) -> Ended | None:
        """Takes the verdict of an execution that ended since this task missed."""
        task = miss.task
        if result := self._lookup.results([(task, miss.key)]).get(task.name):
            return Ended(reuse(task, miss.key, result, "joined", miss.reasons))
        execution = self._store.results.latest_verdict(miss.key, miss.since)
        return self._ended(miss, execution, "joined", False) if execution and execution.verdict == "code" else None

    def _finish(self, name: str, future: Future[Execution]) -> Ended:
        miss = self._misses[name]
        self._running.remove(name)
        unjudged = TaskRun(name, miss.task.kind, "CANCELED", None, miss.key, False, miss.reasons, "canceled")
        try:
            execution = future.result()
            with transaction(self._store.db):
                add_to_history(self._session, name, execution, is_comparable=miss.task.recipe.level != "open")
                flaky = self._store.results.record(execution, reusable=miss.task.recipe.level != "open")
            return self._ended(miss, execution, "ran", flaky)
        except Canceled:
            return Ended(unjudged)
        except (KeyrunError, OSError) as error:
            cause = error if isinstance(error, KeyrunError) else as_machine_error(error, self._store.settings.home)
            message = f"{cause.message}. {cause.hint}".encode(errors="backslashreplace").decode()
            failed = unjudged._replace(status="FAILED", verdict="machine", failure_kind="MACHINE", message=message)
            return Ended(failed, lost_inputs=isinstance(error, BadBlob))
        finally:
            self._leave(miss)

    def _leave(self, miss: _Miss) -> None:
        del self._misses[miss.task.name]
        self._queue.release(miss.task.name)
        if miss.claim:
            miss.claim.release()

    def _ended(self, miss: _Miss, execution: Execution, source: Source, flaky: bool) -> Ended:
        status = _STATUSES[execution.verdict]
        task = TaskRun(
            task=miss.task.name,
            kind=miss.task.kind,
            status=status,
            source=source,
            key=miss.key,
            flaky=flaky,
            reasons=miss.reasons,
            verdict="flaky" if flaky and execution.verdict in ("passed", "code") else execution.verdict,
            failure_kind=execution.failure_kind,
            message=execution.message,
            execution=execution.id,
            outputs=execution.outputs,
            duration_s=execution.duration_s,
        )
        return Ended(task, self._store.blobs.tail(execution.log, _TAIL_BYTES) if status == "FAILED" else b"")
