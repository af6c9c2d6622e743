"""Where the pages about runs get their values: a server, or this machine."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from keyrun.ci.runs import Filter
from keyrun.local.history import RunSummary
from keyrun.local.hit_rate import HitRate
from keyrun.local.tests import Order, Tests
from keyrun.local.view import RunView

T = TypeVar("T")


class Records(Protocol):
    def about(self, run: str, operation: Callable[[RunView], T]) -> T: ...

    def repositories(self) -> list[str]:
        """Empty on a laptop."""

    def runs(self, wanted: Filter, before: str | None, limit: int) -> Sequence[RunSummary]: ...

    def tests(self, repo: str | None, *, flaky: bool, order: Order, limit: int) -> Tests: ...

    def hit_rate(self, repo: str | None, days: int) -> HitRate: ...

    def may_steer(self, view: RunView) -> bool: ...

    def cancel(self, run: str) -> None: ...

    def rerun(self, run: str, task: str | None) -> str | None:
        """With a task, only that, whatever is stored. Returns the new run, if it has one yet."""
