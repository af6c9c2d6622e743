"""Measuring one job from outside it, in the cgroup that it shares with us."""

import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from keyrun.insights.health import JobReport
from keyrun.machines import readings
from keyrun.machines.key import Key
from keyrun.machines.memory_group import MemoryGroup
from keyrun.model.errors import KeyrunError
from keyrun.model.observer import Observer

SAMPLE_S = 0.2
"""The kernel's own peak counts cached files, and cannot be reset for each job."""


class Subject(NamedTuple):
    host: str
    runner: str
    repo: str
    run: int
    attempt: int
    job: str


class Reporter:
    """Sends in the background and in order, so that a slow server holds nothing up. A failed report is lost."""

    def __init__(self, key: Key, observer: Observer) -> None:
        self._key, self._observer, self._thread = key, observer, ThreadPoolExecutor(1)

    def send(self, report: JobReport) -> None:
        self._thread.submit(self._send, report)

    def close(self) -> None:
        self._thread.shutdown()

    def _send(self, report: JobReport) -> None:
        try:
            self._key.send(report)
        except KeyrunError as error:
            self._observer.warning(f"the report on run {report.run} was not taken: {error.message}")


class Meter:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._group = MemoryGroup.of(os.getpid())
        self._kills_before = self._group.kills() if self._group else None
        self._subject: Subject | None = None

    def begin(self, subject: Subject) -> None:
        self._subject, self._id, self._began = subject, secrets.token_hex(8), time.time()
        self._swapped_before = readings.swap()[2]
        self._peak, self._peak_load, self._has_told_of_a_kill = 0, 0.0, False

    def sample(self) -> None:
        """The first kill is told at once, as the next may take us, or the whole service."""
        if self._subject:
            self._measure()
            if self._kills() and not self._has_told_of_a_kill:
                self._has_told_of_a_kill = True
                self.send()

    def send(self) -> None:
        if not self._subject:
            return
        self._measure()
        report = JobReport(
            id=self._id,
            **self._subject._asdict(),
            seconds=round(max(0, time.time() - self._began), 1),
            peak_memory=self._peak if self._group else None,
            memory_cap=self._group.cap() if self._group else None,
            oom_kills=self._kills(),
            swapped=max(0, readings.swap()[2] - self._swapped_before),
            peak_load=self._peak_load,
        )
        self._reporter.send(report)

    def _measure(self) -> None:
        self._peak = max(self._peak, self._group.used() if self._group else 0)
        self._peak_load = max(self._peak_load, readings.load())

    def _kills(self) -> int | None:
        now = self._group.kills() if self._group else None
        return None if now is None or self._kills_before is None else max(0, now - self._kills_before)
