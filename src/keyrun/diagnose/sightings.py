"""What the readers of tools' output note down as a log goes by, in bounded memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from keyrun.diagnose.findings import Span, TestStatus
from keyrun.diagnose.sources import Place

MAX_ERRORS = 2000
"""Of each certainty."""
MAX_TESTS = 100_000
_MAX_NAME = 500
_MAX_PLACES = 40


class Certainty(IntEnum):
    """That a line states what made the task fail. The first error is the earliest of the most certain."""

    REPORTED = 0
    """A known tool says so."""
    PLACED = 1
    """A traceback, or a message with a file and a line."""
    WORDED = 2
    VAGUE = 3


@dataclass
class Scope:
    """A file, package or class of tests. Go names it only after its tests."""

    scheme: str
    name: str = ""


class Test(NamedTuple):
    scope: Scope
    name: str
    status: TestStatus
    duration_s: float | None


@dataclass
class Error:
    start: int
    end: int
    at: int
    message: str
    scope: Scope | None = None
    test: str | None = None
    places: list[Place] = field(default_factory=list)
    """The likeliest first."""

    @property
    def span(self) -> Span:
        return Span(self.start, self.at, self.end)

    def state(self, number: int, message: str) -> None:
        self.at, self.end, self.message = number, max(self.end, number), message[: 2 * _MAX_NAME]

    def add_place(self, path: str, line: str | None, *, first: bool = False) -> None:
        self.places.insert(0 if first else len(self.places), (path[:_MAX_NAME], int(line[:9]) if line else None))
        del self.places[_MAX_PLACES:]


class Sightings:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self.errors: dict[Certainty, list[Error]] = {certainty: [] for certainty in Certainty}
        self.tests: list[Test] = []
        self.failures_counted: int | None = None
        """By the runners' own summaries."""
        self.counted_at = 0
        """The line of the last of them."""
        self.stopped_early = False
        self.is_cut = False
        self._announce = announce
        self._announced: set[str] = set()

    def error(self, number: int, message: str, certainty: Certainty = Certainty.REPORTED) -> Error:
        error = Error(number, number, number, "")
        error.state(number, message)
        if len(self.errors[certainty]) < MAX_ERRORS:
            self.errors[certainty].append(error)
        else:
            self.is_cut = True
        return error

    def failure(self, number: int, message: str, scope: Scope, name: str) -> Error:
        """An error that is a test's."""
        self.test(scope, name, "failed")
        error = self.error(number, message)
        error.scope, error.test = scope, name[:_MAX_NAME]
        return error

    def adopt(self, error: Error, scope: Scope, name: str) -> None:
        """For what a test said before it was known to have failed."""
        kept = self.failure(error.at, error.message or f"{name} failed", scope, name)
        kept.start, kept.end, kept.places = error.start, error.end, error.places

    def test(self, scope: Scope, name: str, status: TestStatus, duration_s: float | None = None) -> None:
        if len(self.tests) < MAX_TESTS or (status == "failed" and len(self.tests) < MAX_TESTS + MAX_ERRORS):
            self.tests.append(Test(scope, name[:_MAX_NAME], status, duration_s))
        elif status == "failed":
            self.is_cut = True
        if status == "failed":
            self.announce(name if scope.scheme in ("go", "cargo") else f"{scope.name} {name}".strip())

    def announce(self, test: str) -> None:
        if test not in self._announced and len(self._announced) < MAX_ERRORS:
            self._announced.add(test)
            self._announce(test[:_MAX_NAME])

    def count_failures(self, number: int, count: int) -> None:
        self.counted_at = number
        self.failures_counted = (self.failures_counted or 0) + count


class Reader(ABC):
    """Follows one tool's output."""

    def __init__(self, seen: Sightings) -> None:
        self.seen = seen
        self.error: Error | None = None
        """The one whose lines are going by."""

    @abstractmethod
    def read(self, number: int, line: str) -> bool:
        """Returns whether the line is this tool's, so that no other reader need look at it."""

    def finish(self) -> None:
        """The log has ended."""
        self.error = None
