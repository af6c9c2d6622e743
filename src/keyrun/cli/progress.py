"""What is going on, as plain lines. On a terminal, live.py adds a display below them."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from typing import TextIO

from keyrun.cli.output import write
from keyrun.model import wording
from keyrun.model.observer import Observer
from keyrun.model.results import Reason, TaskRun
from keyrun.model.text import printable
from keyrun.model.units import format_duration

TAIL_LINES = 40
FAILING_SHOWN = 20


class Progress(Observer):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._failing: Counter[str] = Counter()

    def warning(self, message: str) -> None:
        self._once(f"warning: {message}")

    def preparing(self, label: str, done: int = 0, total: int | None = None) -> None:
        self._once(f"{label}...")

    def waiting(self, task: str) -> None:
        self._line("wait", f"{task}  another execution of its key is under way", self._stream)

    def started(self, task: str, reasons: Sequence[Reason]) -> None:
        self._line("start", f"{task}  {wording.first_reason(reasons)}", self._stream)

    def test_failed(self, task: str, test: str) -> None:
        with self._lock:
            self._failing[task] += 1
            if self._failing[task] <= FAILING_SHOWN:
                self._line("failing", f"{task}  {test}", self._stream)

    def checking(self, task: str, how: str) -> None:
        self._line("check", f"{task}  {how}", self._stream)

    def finished(self, task: TaskRun, log_tail: bytes) -> None:
        notes = [] if task.duration_s is None else [format_duration(task.duration_s)]
        notes += ["joined"] if task.source == "joined" else []
        notes += ["flaky"] if task.flaky else []
        notes += filter(None, [self._note(task)])
        lines = log_tail.decode(errors="replace").rstrip("\n").split("\n")[-TAIL_LINES:] if log_tail else []
        if lines and lines[-1] == f"keyrun: {task.message}":
            lines.pop()
        # Of a line that a progress bar kept redrawing, only the last state is shown.
        tail = "".join(f"\n  | {line.rstrip().rpartition(chr(13))[2]}" for line in lines)
        label = "machine" if task.verdict == "machine" else task.status.lower()
        self._line(label, f"{task.task}  {', '.join(notes)}{tail}", self._stream)

    def entering(self, task: str, command: Sequence[str]) -> None:
        self._line("", f"This is the sandbox of {task}; `exit` leaves it. The task runs:", sys.stderr)
        self._line("", f"  {wording.command(command)}", sys.stderr)

    def close(self) -> None: ...

    def _note(self, task: TaskRun) -> str | None:
        return task.message if task.failure_kind else None

    def _once(self, message: str) -> None:
        with self._lock:
            if message not in self._said:
                self._said.add(message)
                self._line("", message, sys.stderr)

    def _line(self, label: str, rest: str, stream: TextIO) -> None:
        with self._lock:
            write(stream, printable(f"{label:9}{rest}" if label else rest).rstrip() + "\n")


def progress_for(*, on_stdout: bool) -> Progress:
    stream = sys.stdout if on_stdout else sys.stderr
    if stream.isatty() and os.environ.get("TERM") != "dumb":
        from keyrun.cli.live import LiveProgress

        return LiveProgress(stream)
    return Progress(stream)
