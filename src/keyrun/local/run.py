"""`keyrun run`: reuse what the store has, execute the rest, and record it all."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keyrun.db.connection import transaction
from keyrun.local.lookup import Lookup
from keyrun.local.selection import Selected
from keyrun.local.session import Session
from keyrun.model.errors import KeyrunError
from keyrun.model.ids import Digest, GitId
from keyrun.model.results import Status, TaskRun, count, reuse
from keyrun.plan.scheduler import Frontier
from keyrun.store.blobs import BadBlob
from keyrun.store.trees import check_tree

if TYPE_CHECKING:
    from keyrun.local.misses import Ended, Misses

_GRACE_S = 5
_MAX_PASSES = 4
"""A further pass is needed only when stored outputs are found damaged on their way into a sandbox."""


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
            return 1 if any(task.verdict == "code" for task in self.tasks) else 3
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
) -> Run:
    selected = Selected(session, targets, rev, base)
    project, store = selected.project, session.store
    driver = _Driver(selected, targets, jobs, fail_fast, rerun)
    with _signals_cancel(session) as interrupted:
        try:
            tasks = driver.drive()
        except KeyrunError:
            store.history.end(session.checkout, driver.record, "FAILED", {})
            raise
        status: Status = "PASSED"
        if any(task.status != "PASSED" for task in tasks):
            status = "CANCELED" if interrupted.is_set() else "FAILED"
        counts = count(tasks)
        with transaction(store.db):
            store.history.end(session.checkout, driver.record, status, counts)
    size = store.estimate_size()
    if not interrupted.is_set() and (size is None or size > store.settings.store_size):
        from keyrun.store.eviction import evict

        # Going a little below the bound spares the next runs the same work.
        evict(store, store.settings.store_size * 9 // 10, keep_own=True)
    return Run(driver.record.id, status, counts, tasks, project.commit, project.tree, selected.notes)


@contextmanager
def _signals_cancel(session: Session) -> Iterator[threading.Event]:
    """An exception at an arbitrary point could lose a finished result, so signals only set a flag."""
    interrupted = threading.Event()

    # A stalled fetch or another process's download cannot be canceled. The sandboxes die with us.
    last_resort = threading.Timer(_GRACE_S, os._exit, [130])

    def handle(*_: object) -> None:
        if not interrupted.is_set():
            interrupted.set()
            session.cancel.set()
            last_resort.start()

    with ExitStack() as restore:
        restore.callback(last_resort.cancel)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, handle))
        yield interrupted


class _Driver:
    def __init__(
        self, selected: Selected, targets: Sequence[str], jobs: int | None, fail_fast: bool, rerun: bool
    ) -> None:
        self._project = project = selected.project
        self._session = session = project.session
        self._tasks = selected.tasks
        self._grow = selected.grow
        self._jobs = jobs
        self._fail_fast = fail_fast
        self._lookup = Lookup(project, selected.targets if rerun else frozenset(), selected.passes_at_base)
        self._latest = self._lookup.latest
        self._misses: Misses | None = None
        self._ended: dict[str, TaskRun] = {}
        self.record = session.store.history.begin(
            session.checkout, session.store.session, project.commit, project.tree, targets
        )

    def drive(self) -> list[TaskRun]:
        self._session.observer.planned(len(self._tasks))
        try:
            for passes_left in reversed(range(_MAX_PASSES)):
                if not self._pass(may_repeat=passes_left > 0) or self._session.cancel.is_set():
                    break
            rest = list(self._misses.unstarted()) if self._misses else []
        finally:
            if self._misses:
                self._misses.close()
        self._ended |= {task.task: task for task in rest}
        for name in [name for name in self._tasks if name not in self._ended]:
            self._ended[name] = self._never_reached(name)
            rest.append(self._ended[name])
        self._save(rest)
        return [self._ended[name] for name in self._tasks]

    def _pass(self, *, may_repeat: bool) -> bool:
        """Returns whether some task is still to be tried, after making its dependencies again."""
        earlier, self._ended = self._ended, {}
        frontier = Frontier(self._tasks)
        outputs: dict[str, Digest] = {}
        repeat = False

        def settle(tasks: list[TaskRun]) -> None:
            self._save(tasks)
            for task in tasks:
                self._ended[task.task] = task
                if task.outputs:
                    outputs[task.task] = task.outputs
                    frontier.passed(task.task)
                    if self._tasks[task.task].recipe.emits:
                        frontier.add(self._grow(self._tasks[task.task], task.outputs))
                        self._session.observer.planned(len(self._tasks))

        while True:
            while names := frontier.take():
                settle(self._look_up(names, outputs, earlier))
            if not (self._misses and self._misses.is_busy):
                return repeat
            for ended in self._misses.advance():
                if ended.lost_inputs and may_repeat:
                    repeat = True
                else:
                    settle([ended.task])
                    self._announce(ended)

    def _look_up(self, names: list[str], outputs: dict[str, Digest], earlier: dict[str, TaskRun]) -> list[TaskRun]:
        """Returns the tasks that need no execution, and queues the others."""
        keyed = [(self._tasks[name], self._project.key(self._tasks[name], outputs)) for name in names]
        hits = self._lookup.results(keyed)
        settled = []
        for task, key in keyed:
            if (before := earlier.get(task.name)) and before.key == key and self._still_holds(before):
                settled.append(before)
            elif task.name in hits:
                settled.append(reuse(task, key, hits[task.name], "hit"))
            else:
                if self._misses is None:
                    from keyrun.local.misses import Misses  # the sandbox costs an all-hit run nothing

                    self._misses = Misses(self._project, self._tasks, self._lookup, self._jobs)
                self._misses.add(task, key, outputs)
        self._session.observer.hits(sum(task.task not in earlier for task in settled))
        return settled

    def _still_holds(self, task: TaskRun) -> bool:
        try:
            if task.outputs:
                check_tree(self._session.store.blobs, task.outputs)
        except BadBlob:
            return False
        return True

    def _announce(self, ended: "Ended") -> None:
        self._session.observer.finished(ended.task, ended.log_tail)
        if self._fail_fast and ended.task.status == "FAILED":
            self._session.cancel.set()

    def _never_reached(self, name: str) -> TaskRun:
        task = self._tasks[name]
        blocker = next((dep for dep in task.deps if self._ended[dep].status in ("FAILED", "SKIPPED")), None)
        if blocker:
            message = f'it needs "{blocker}", which did not pass'
            return TaskRun(name, task.kind, "SKIPPED", None, None, False, (), "never_ran", None, message)
        return TaskRun(name, task.kind, "CANCELED", None, None, False, (), "canceled")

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
