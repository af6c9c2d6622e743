"""The hit rate day by day, and what caused the misses."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NamedTuple

from keyrun.model.results import ReasonKind
from keyrun.model.times import DAY_S, timestamp
from keyrun.store.courses import Among, Courses, DayTotal, Miss

_INPUTS_LISTED = 25
_INPUTS_PER_MISS = 100


class Day(NamedTuple):
    day: str
    runs: int
    hit: int
    joined: int
    ran: int
    hit_rate: float | None
    """Hits among the tasks that got a result."""


class Cause(NamedTuple):
    name: str
    misses: int
    seconds: float
    """What those misses took. One with several causes counts for each."""


@dataclass(frozen=True)
class HitRate:
    hit_rate: float | None
    days: list[Day]
    misses_read: int
    """How many of the newest misses the causes come from."""
    inputs: list[Cause]
    kinds: list[Cause]


def hit_rate(
    courses: Courses, among: Among, days: int, totals_since: Callable[[Among, float], Iterable[DayTotal]]
) -> HitRate:
    """Days are in UTC, and the last is today."""
    today = int(time.time() // DAY_S)
    since = (today - days + 1) * DAY_S
    by_day = {day: Counter[str]() for day in range(today - days + 1, today + 1)}
    for each in totals_since(among, since):
        by_day[min(today, each.day)].update(runs=each.with_tasks, hit=each.hit, joined=each.joined, ran=each.ran)
    inputs, kinds, read = _Tally(), _Tally(), 0
    for misses in courses.misses_since(among, since):
        for name, changed in _changed_inputs(misses).items():
            if (miss := misses[name]).source == "ran":
                inputs.add(changed, miss.duration_s)
                kinds.add({reason.kind for reason in miss.reasons}, miss.duration_s)
                read += 1
    listed = [
        Day(timestamp(day * DAY_S)[:10], each["runs"], each["hit"], each["joined"], each["ran"], _rate(each))
        for day, each in by_day.items()
    ]
    return HitRate(_rate(sum(by_day.values(), Counter())), listed, read, inputs.most(_INPUTS_LISTED), kinds.most(None))


def _changed_inputs(misses: Mapping[str, Miss]) -> dict[str, set[str]]:
    """A task that missed for a dependency's outputs missed for the inputs that changed them."""
    upstream = {
        name: [reason.name for reason in miss.reasons if reason.kind == "upstream" and reason.name in misses]
        for name, miss in misses.items()
    }
    found: dict[str, set[str]] = {}
    for name in TopologicalSorter(upstream).static_order():
        own = {reason.name for reason in misses[name].reasons if reason.kind == "input"}
        found[name] = set(sorted(own.union(*(found[dep] for dep in upstream[name])))[:_INPUTS_PER_MISS])
    return found


def _rate(counts: Counter[str]) -> float | None:
    results = counts["hit"] + counts["joined"] + counts["ran"]
    return round(counts["hit"] / results, 4) if results else None


class _Tally:
    def __init__(self) -> None:
        self._causes: dict[str, tuple[int, float]] = {}

    def add(self, names: set[str] | set[ReasonKind], seconds: float) -> None:
        for name in names:
            misses, before = self._causes.get(name, (0, 0))
            self._causes[name] = misses + 1, before + seconds

    def most(self, limit: int | None) -> list[Cause]:
        causes = (Cause(name, misses, round(seconds, 3)) for name, (misses, seconds) in self._causes.items())
        return sorted(causes, key=lambda cause: (-cause.misses, -cause.seconds, cause.name))[:limit]
