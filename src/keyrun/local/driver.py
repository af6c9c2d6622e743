"""Taking a graph of tasks through the store and the machine."""

from typing import TYPE_CHECKING

from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.model.ids import Digest
from keyrun.model.observer import Observer
from keyrun.model.results import TaskRun, reuse
from keyrun.model.task import Task
from keyrun.plan.scheduler import Frontier
from keyrun.store.blobs import BadBlob
from keyrun.store.trees import EMPTY_TREE

if TYPE_CHECKING:
    from keyrun.diagnose.quarantine import Quarantine
    from keyrun.local.backlog import Backlog

_MAX_PASSES = 4
"""A further pass is needed only when stored outputs are found damaged on their way into a sandbox."""


class Driver:
    def __init__(
        self, project: Project, tasks: dict[str, Task], lookup: Lookup, observer: Observer, jobs: int | None
    ) -> None:
        self._project = project
        self._session = project.session
        self._tasks = tasks
        self._lookup = lookup
        self._observer = observer
        self._jobs = jobs
        self._misses: Backlog | None = None
        self._ended: dict[str, TaskRun] = {}

    def drive(self) -> list[TaskRun]:
        self._observer.planned(len(self._tasks))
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
                        self._observer.planned(len(self._tasks))

        while True:
            while names := frontier.take():
                settle(self._look_up(names, outputs, earlier))
            if not (self._misses and self._misses.is_busy):
                return repeat
            batch = list(self._misses.advance())
            repeat |= may_repeat and any(ended.lost_inputs for ended in batch)
            judged = [(self._judged(task), tail) for task, tail, lost in batch if not (lost and may_repeat)]
            settle([task for task, _ in judged])
            for task, log_tail in judged:
                self._announce(task, log_tail)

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
                    self._misses = self._session.open_backlog(
                        self._project, self._tasks, self._lookup, self._observer, self._jobs
                    )
                self._misses.add(task, key, outputs)
        self._observer.hits(sum(task.task not in earlier for task in settled))
        return settled

    def _still_holds(self, task: TaskRun) -> bool:
        try:
            if task.outputs:
                self._session.store.check_outputs(task.outputs)
        except BadBlob:
            return False
        return True

    def _announce(self, task: TaskRun, log_tail: bytes) -> None:
        self._observer.finished(task, log_tail)

    def _never_reached(self, name: str) -> TaskRun:
        task = self._tasks[name]
        blocker = next((dep for dep in task.deps if self._ended[dep].status in ("FAILED", "SKIPPED")), None)
        if blocker:
            message = f'it needs "{blocker}", which did not pass'
            return TaskRun(name, task.kind, "SKIPPED", None, None, False, (), "never_ran", None, message)
        return TaskRun(name, task.kind, "CANCELED", None, None, False, (), "canceled")

    def _grow(self, emitter: Task, outputs: Digest) -> dict[str, Task]:
        """Adds what the emitter defines to the tasks, and returns it."""
        return {}

    def _quarantine_for(self, name: str) -> "Quarantine | None":
        return None

    def _judged(self, task: TaskRun) -> TaskRun:
        """A task that only quarantined tests fail passes in this run. Its execution stays a failure."""
        if task.failure_kind not in ("TEST", "BUILD", "LINT") or not (quarantine := self._quarantine_for(task.task)):
            return task
        from keyrun.diagnose.quarantine import why_it_still_blocks
        from keyrun.local.evidence import last_failure

        failure = last_failure(self._session, self._session.store.results.execution(task.execution or ""))
        if failure is None or not quarantine.covers(failure):
            return task
        if why := why_it_still_blocks(failure, self._tasks[task.task].recipe):
            return task._replace(message=f"{task.message}; its failing tests are quarantined, but {why}")
        return task._replace(
            status="PASSED", verdict="flaky", message="only quarantined tests failed", outputs=EMPTY_TREE
        )

    def _save(self, tasks: list[TaskRun]) -> None: ...
