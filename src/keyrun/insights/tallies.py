"""Counting in little memory."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import lru_cache

from keyrun.forge.actions_values import Job
from keyrun.insights.evidence import Judgement
from keyrun.insights.values import FailureCounts, Spread
from keyrun.model.times import DAY_S

FAILING = ("code", "machine", "flaky", "pre_existing", "never_ran")


class Tally:
    def __init__(self) -> None:
        self.waits, self.runs = array("q"), array("q")
        self._failures: Counter[str] = Counter()
        self.jobs = 0

    def add(self, job: Job, judgement: Judgement, *, is_timed: bool) -> None:
        self.jobs += 1
        if is_timed:
            self.waits.append(job.wait_s)
            self.runs.append(job.run_s)
        if judgement.verdict in FAILING:
            self._failures[judgement.verdict] += 1
            self._failures["uncertain"] += not judgement.is_certain

    @property
    def failures(self) -> FailureCounts:
        return FailureCounts._make(self._failures[name] for name in FailureCounts._fields)


def spread(seconds: Iterable[int]) -> Spread:
    """By nearest rank, so each is a value that occurred."""
    ordered = sorted(seconds)
    return Spread._make(ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None for rank in (50, 95))


def covered_s(starts: Sequence[float], ends: Sequence[float]) -> float:
    """The time in which at least one of these spans was going on."""
    total, reached = 0.0, -math.inf
    for start, end in zip(sorted(starts), sorted(ends), strict=True):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def day_of(moment: float) -> int:
    return int(moment // DAY_S)


@lru_cache(512)
def day_name(day: int) -> str:
    return datetime.fromtimestamp(day * DAY_S, UTC).strftime("%Y-%m-%d")


def whole_minutes(seconds: float) -> int:
    """As GitHub bills a job. Its times are whole seconds, so even one of none has run."""
    return max(1, math.ceil(round(seconds / 60, 6)))
