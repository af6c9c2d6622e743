"""What one try of a task showed, as it is stored beside the execution."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from keyrun.model.ids import canonical_json

TestStatus = Literal["passed", "failed", "flaky", "skipped"]


class Problem(NamedTuple):
    path: str | None
    """In the repository."""
    line: int | None
    message: str


class Span(NamedTuple):
    """The lines of a log that are about an error, and the one among them that states it."""

    start: int
    at: int
    end: int


class TestResult(NamedTuple):
    test_id: str
    status: TestStatus
    duration_s: float | None = None
    problem: Problem | None = None
    span: Span | None = None


class Excerpt(NamedTuple):
    text: str
    first: int
    last: int


class Findings(NamedTuple):
    """Nothing here but the durations differs between two tries that fail alike."""

    passed: bool
    tests: tuple[TestResult, ...] = ()
    first_error: Problem | None = None
    excerpt: Excerpt | None = None
    signs: tuple[str, ...] = ()
    """A digest for each error that belongs to no test, without its line number."""
    only_tests_failed: bool = False
    """The runner got through all of its tests, and nothing but those listed went wrong."""
    is_cut: bool = False
    """There was more than is listed."""
    notes: tuple[str, ...] = ()
    """What was wrong with the reports."""

    @property
    def failing(self) -> dict[str, TestResult]:
        return {test.test_id: test for test in self.tests if test.status == "failed"}


def encode(tries: Iterable[Findings]) -> bytes:
    return canonical_json(list(tries))


def decode(data: bytes) -> list[Findings]:
    tries = []
    for passed, tests, first, excerpt, signs, only_tests_failed, is_cut, notes in json.loads(data):
        results = tuple(
            TestResult(name, status, took, why and Problem(*why), span and Span(*span))
            for name, status, took, why, span in tests
        )
        first, excerpt = first and Problem(*first), excerpt and Excerpt(*excerpt)
        tries.append(Findings(passed, results, first, excerpt, tuple(signs), only_tests_failed, is_cut, tuple(notes)))
    return tries
