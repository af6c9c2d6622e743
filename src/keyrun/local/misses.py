"""Getting misses executed: by our own workers, or by whoever is already executing the same key."""

import queue
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from keyrun.execute.executor import Executor, Work
from keyrun.execute.terms import Terms
from keyrun.local.backlog import Ended, ranking
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.tests import add_to_history
from keyrun.model.errors import PASSING_FAULTS, Canceled, KeyrunError, MachineError
from keyrun.model.ids import Digest, Key
from keyrun.model.observer import Observer
from keyrun.model.results import Execution, Reason, Source, TaskRun, executed, reuse, untested
from keyrun.model.task import Task
from keyrun.plan.scheduler import Queue, by_reasons, split_by_order
from keyrun.sandbox.capacity import machine_capacity
from keyrun.store.blobs import BadBlob
from keyrun.store.disk import as_machine_error
from keyrun.store.live import LiveLog, is_asked_to_stop
from keyrun.store.locks import FileLock

_POLL_S = 0.05
_TAIL_BYTES = 16 << 10
_MACHINE_PAUSES_S = (0.25, 1)


@dataclass
class _Miss:
    task: Task
    key: Key
    work: Work
    reasons: tuple[Reason, ...]
    since: float = field(default_factory=time.time)
    claim: FileLock | None = None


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
        self._rank = ranking(tasks, store.tests.of_tasks(session.clone), lookup.latest)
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
        if is_asked_to_stop(self._store.scratch):
            self._session.interrupt()
        if not self._session.cancel.is_set():
            self._queue_unheld()
            for name in [name for name in self._waiting if not self._store.is_claimed(self._misses[name].key)]:
                self._waiting.remove(name)
                self._enqueue(name)
            while admitted := self._queue.admit():
                if ended := self._start(self._misses[admitted]):
                    yield ended
                    return
        with suppress(queue.Empty):
            yield self._finish(*self._done.get(timeout=_POLL_S))

    def unstarted(self) -> Iterator[TaskRun]:
        for miss in self._misses.values():
            yield untested(miss.task, miss.key, miss.reasons, "canceled")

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
        held = [self._misses[name].task for name in self._held]
        ready, self._held = split_by_order(held, self._misses.keys() - set(self._held) if held else ())
        for name in ready:
            self._enqueue(name)

    def _enqueue(self, name: str) -> None:
        miss = self._misses[name]
        self._queue.add(miss.task, by_reasons(self._priorities[name], miss.reasons))

    def _start(self, miss: _Miss) -> Ended | None:
        name = miss.task.name
        if miss.task.recipe.secrets:
            self._leave(miss)
            why = "it has secrets, which only a server releases, after a merge"
            skipped = untested(miss.task, miss.key, miss.reasons, "never_ran", why)
            return Ended(skipped)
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

        def execute() -> Execution:
            with closing(LiveLog(self._store.scratch, name, miss.reasons)) as live:
                terms = Terms(on_failing_test=partial(self._observer.test_failed, name), on_log=live.write)
                return self._executor.execute(miss.work, terms)

        for pause_s in _MACHINE_PAUSES_S if miss.task.recipe.level != "open" else ():
            try:
                execution = execute()
                if execution.verdict != "machine" or execution.has_lost_its_guest:
                    return execution
                why = execution.message
            except MachineError as error:
                if error.code not in PASSING_FAULTS:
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
        try:
            execution = future.result()
            with self._store.db.transaction():
                add_to_history(self._session, name, execution, is_comparable=miss.task.recipe.level != "open")
                flaky = self._store.results.record(execution, reusable=miss.task.recipe.level != "open")
            return self._ended(miss, execution, "ran", flaky)
        except Canceled:
            return Ended(untested(miss.task, miss.key, miss.reasons, "canceled"))
        except (KeyrunError, OSError) as error:
            cause = error if isinstance(error, KeyrunError) else as_machine_error(error, self._store.settings.home)
            message = f"{cause.message}. {cause.hint}".encode(errors="backslashreplace").decode()
            failed = untested(miss.task, miss.key, miss.reasons, "machine", message)
            return Ended(failed, lost_inputs=isinstance(error, BadBlob))
        finally:
            self._leave(miss)

    def _leave(self, miss: _Miss) -> None:
        del self._misses[miss.task.name]
        self._queue.release(miss.task.name)
        if miss.claim:
            miss.claim.release()

    def _ended(self, miss: _Miss, execution: Execution, source: Source, flaky: bool) -> Ended:
        task = executed(miss.task, execution, source, flaky, miss.reasons)
        return Ended(task, self._store.blobs.tail(execution.log, _TAIL_BYTES) if task.status == "FAILED" else b"")
