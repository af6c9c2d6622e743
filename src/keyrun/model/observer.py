"""How long operations tell a front what is going on."""

from collections.abc import Sequence

from keyrun.model.results import Reason, TaskRun


class Observer:
    """Ignores everything. Methods may be called from any thread."""

    def warning(self, message: str) -> None: ...

    def preparing(self, label: str, done: int = 0, total: int | None = None) -> None:
        """A toolchain or an image is on its way; the numbers are bytes."""

    def prepared(self, label: str) -> None: ...

    def began(self, run: str) -> None: ...

    def planned(self, tasks: int) -> None: ...

    def hits(self, count: int) -> None: ...

    def waiting(self, task: str) -> None:
        """Another execution of the task's key is under way."""

    def started(self, task: str, reasons: Sequence[Reason]) -> None: ...

    def test_failed(self, task: str, test: str) -> None:
        """The log of a task that is still running names a failing test."""

    def checking(self, task: str, how: str) -> None:
        """The task is executed once more, to find out about a result."""

    def finished(self, task: TaskRun, log_tail: bytes) -> None:
        """A task that was not a hit has ended. The tail is given for failures only."""

    def entering(self, task: str, command: Sequence[str]) -> None:
        """A shell is about to open in the sandbox of a task that has this command."""
