"""Runs that go on in the background while a front answers."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from keyrun.local.run import Run
from keyrun.local.session import Session, in_session
from keyrun.model.observer import Observer
from keyrun.model.results import Reason, TaskRun

_FAILING_LISTED = 50


class BackgroundRun(Observer):
    def __init__(self, folder: str, operation: Callable[[Session], Run]) -> None:
        self.id: str | None = None
        self.result: Future[Run] = Future()
        self.total = self.done = 0
        self.news = ""
        self.running: dict[str, list[str]] = {}
        """By task: the tests that its log has shown to fail so far."""
        self._session: Session | None = None
        self._is_stopped = False
        self.thread = threading.Thread(target=self._perform, args=(folder, operation), daemon=True)
        self.thread.start()

    @property
    def error(self) -> BaseException | None:
        """What ended it after it had begun."""
        return self.result.exception() if self.id and self.result.done() else None

    def stop(self) -> None:
        self._is_stopped = True
        if self._session:
            self._session.interrupt()

    def _perform(self, folder: str, operation: Callable[[Session], Run]) -> None:
        def stoppable(session: Session) -> Run:
            self._session = session
            if self._is_stopped:
                session.interrupt()
            return operation(session)

        try:
            self.result.set_result(in_session(folder, self, stoppable))
        except Exception as error:
            self.result.set_exception(error)

    def began(self, run: str) -> None:
        self.id = run

    def preparing(self, label: str, done: int = 0, total: int | None = None) -> None:
        self.news = label

    def planned(self, tasks: int) -> None:
        self.total = tasks

    def hits(self, count: int) -> None:
        self.done += count

    def started(self, task: str, reasons: Sequence[Reason]) -> None:
        self.running[task] = []

    def test_failed(self, task: str, test: str) -> None:
        if len(failing := self.running.get(task, [])) < _FAILING_LISTED:
            failing.append(test)
        self.news = f"{task}: failing {test}"

    def checking(self, task: str, how: str) -> None:
        self.news = f"{task}: {how}"

    def finished(self, task: TaskRun, log_tail: bytes) -> None:
        self.running.pop(task.task, None)
        self.done += 1
        self.news = f"{task.task}: {task.status.lower()}"
