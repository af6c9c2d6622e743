"""One run, as the operations that explain it see it. A server's view knows more, and overrides what differs."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from keyrun.admission.prices import Rates
from keyrun.local.failures import Failure
from keyrun.local.history import RunSummary, summary_of
from keyrun.local.session import Session
from keyrun.model.results import UNFINISHED, ActiveTask, TaskRun
from keyrun.plan.course import Made
from keyrun.store import live
from keyrun.store.courses import Among, Courses, Planned, Written
from keyrun.store.history import RunRecord


class RunView:
    pushed_at: float | None = None
    rates = Rates()
    notes: Sequence[str] = ()
    answer: Any = None

    def __init__(self, session: Session, run: RunRecord) -> None:
        self.session = session
        self.run = run
        self.courses = Courses(session.store.db)
        self.is_unfinished = run.status in UNFINISHED

    @cached_property
    def planned(self) -> Planned:
        return self.courses.planned(self.run)

    @cached_property
    def summary(self) -> RunSummary:
        return summary_of(self.session, self.run)

    @cached_property
    def active(self) -> list[ActiveTask]:
        """It may list a task that has ended, and is being executed again to check that result."""
        return [ActiveTask(each.task, "RUNNING", "on this machine", each.reasons) for each in self._running]

    @cached_property
    def running_since(self) -> dict[str, float]:
        return {each.task: each.since for each in self._running}

    @property
    def among(self) -> Among:
        return Among("checkout", self.planned.checkout)

    @property
    def forerunners(self) -> list[Among]:
        """Where to look for a task's last key, the nearest first."""
        return [Among("checkout", each) for each in (self.planned.checkout, self.session.target_checkout) if each]

    def ref_of(self, checkout: str) -> str | None:
        return None

    def cost(self, misses: Mapping[str, Made]) -> tuple[float, float]:
        """In vCPU seconds and in dollars."""
        used = sum(made.cpu_s or 0 for made in misses.values() if made.source == "ran")
        return round(used, 3), self.rates.of_processor_time(used)

    def writer_of(self, written: Written) -> str | None:
        return written.tier and ("this machine" if written.tier == "local" else "a server's worker")

    def log_so_far(self, task: str) -> bytes | None:
        return live.log_so_far(self._scratch, task) if self.is_unfinished else None

    def pointed(self, failure: Failure) -> Failure:
        """With a repro command that finds this run."""
        return failure

    def check_may_read_outputs(self, task: TaskRun) -> None: ...

    def fetch_code_of(self, run_id: str) -> None:
        """Before its git objects are read."""

    def ask_to_stop(self) -> None:
        live.ask_to_stop(self._scratch)

    @property
    def ended_at(self) -> float | None:
        """None if it was killed."""
        if self.is_unfinished:
            return time.time()
        return None if self.run.duration_s is None else self.run.started_at + self.run.duration_s

    @cached_property
    def _running(self) -> list[live.Running]:
        return live.running(self._scratch) if self.is_unfinished else []

    @property
    def _scratch(self) -> str:
        return os.path.join(self.session.store.sessions, self.planned.session)
