"""Progress on a terminal: running tasks and downloads, redrawn below the finished lines."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from keyrun.cli.progress import Progress
from keyrun.model import wording
from keyrun.model.results import Reason, TaskRun
from keyrun.model.text import printable
from keyrun.model.units import format_size

if TYPE_CHECKING:
    import rich.progress

_COLOURS = {"passed": "green", "failed": "bold red", "failing": "red", "machine": "bold yellow", "canceled": "dim"}
_OVERALL = ("overall", "")


class LiveProgress(Progress):
    """The display, and rich itself, start only when there is something to wait for."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._display: rich.progress.Progress | None = None
        self._rows: dict[tuple[str, str], rich.progress.TaskID] = {}
        self._total = self._done = self._hits = 0

    def preparing(self, label: str, done: int = 0, total: int | None = None) -> None:
        detail = f"{format_size(done)} of {format_size(total)}" if total else ""
        self._show(("download", label), label, detail, done, total if total != done else None)

    def prepared(self, label: str) -> None:
        self._hide(("download", label))

    def planned(self, tasks: int) -> None:
        self._total = tasks

    def hits(self, count: int) -> None:
        self._hits += count
        self._advance(count)

    def waiting(self, task: str) -> None:
        self._show_task(task, "waiting for another execution of its key")

    def started(self, task: str, reasons: Sequence[Reason]) -> None:
        self._show_task(task, wording.first_reason(reasons))

    def finished(self, task: TaskRun, log_tail: bytes) -> None:
        self._hide(("task", task.task))
        self._advance(1)
        super().finished(task, log_tail)

    def close(self) -> None:
        with self._lock:
            if self._display:
                self._display.stop()
            self._display = None
            self._rows.clear()

    def _note(self, task: TaskRun) -> str | None:
        return super()._note(task) or wording.first_reason(task.reasons)

    def _show_task(self, task: str, detail: str) -> None:
        self._show_overall()
        self._show(("task", task), task, detail)

    def _advance(self, count: int) -> None:
        self._done += count
        if _OVERALL in self._rows:
            self._show_overall()

    def _show_overall(self) -> None:
        self._show(_OVERALL, f"{self._done} of {self._total} tasks", f"{self._hits} hit", self._done, self._total)

    def _show(self, row: tuple[str, str], label: str, detail: str, done: int = 0, total: int | None = None) -> None:
        with self._lock:
            display = self._display = self._display or self._start()
            label, detail = printable(label), printable(detail)
            if row not in self._rows:
                self._rows[row] = display.add_task(label, total=total, detail=detail)
            display.update(self._rows[row], description=label, detail=detail, completed=done, total=total)

    def _hide(self, row: tuple[str, str]) -> None:
        with self._lock:
            if self._display and row in self._rows:
                self._display.remove_task(self._rows.pop(row))
            if not self._rows:
                self.close()

    def _line(self, label: str, rest: str, stream: TextIO) -> None:
        with self._lock:
            if self._display is None:
                super()._line(label, rest, stream)
                return
            from rich.text import Text

            line = Text.assemble((f"{label:9}" if label else "", _COLOURS.get(label, "")), printable(rest))
            self._display.console.print(line, soft_wrap=True)

    def _start(self) -> "rich.progress.Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", style="dim", markup=False),
            console=Console(file=self._stream),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=8,
        )
        display.start()
        return display
