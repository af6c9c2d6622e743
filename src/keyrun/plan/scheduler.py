"""Which task may be looked up next, and which miss gets the machine. It starts nothing itself."""

import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keyrun.model.results import Reason
from keyrun.model.task import Task

UNKNOWN_DURATION_S = 1.0
_PER_DEP_S = 0.001
"""Among tasks that have never run, the one built on most others tends to take longest."""
_HALF_A_TENTH = 0.05

Priority = tuple[float, float]
"""Lower starts first."""


class Capacity(NamedTuple):
    cpus: int
    memory: int


def priorities(
    tasks: Mapping[str, Task], failure_chances: Mapping[str, float], durations_s: Mapping[str, float]
) -> dict[str, Priority]:
    """First what is likeliest to fail, in tenths, with all that it needs; then the longest path still to go."""
    urgency = {name: round(failure_chances.get(name, 0), 1) for name in tasks}
    path_after = dict.fromkeys(tasks, 0.0)
    ranked = {}
    for task in reversed(list(tasks.values())):
        path = path_after[task.name] + durations_s.get(task.name, UNKNOWN_DURATION_S + len(task.deps) * _PER_DEP_S)
        ranked[task.name] = (-urgency[task.name], -path)
        for dep in task.deps:
            path_after[dep] = max(path_after[dep], path)
            urgency[dep] = max(urgency[dep], urgency[task.name])
    return ranked


def by_reasons(priority: Priority, reasons: Iterable[Reason]) -> Priority:
    """A task that has changed itself is likelier to fail than one that follows a dependency. History counts more."""
    only_follows = {reason.kind for reason in reasons} == {"upstream"}
    return priority[0] + _HALF_A_TENTH * only_follows, priority[1]


def split_by_order(tasks: Iterable[Task], under_way: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns the misses that may be queued, and those that come `after` another.

    Only what is on its way holds others back, so tasks that name each other cannot wait for ever.
    """
    ahead, ready, held = set(under_way), [], []
    for task in sorted(tasks, key=lambda task: bool(task.after)):
        if ahead.isdisjoint(task.after):
            ready.append(task.name)
            ahead.add(task.name)
        else:
            held.append(task.name)
    return ready, held


class Frontier:
    """Releases each task once all of its dependencies have passed."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._waiting_for: dict[str, int] = {}
        self._released: list[str] = []
        self._dependents: dict[str, list[str]] = {}
        self._passed: set[str] = set()
        self.add(tasks)

    def add(self, tasks: Mapping[str, Task]) -> None:
        """More tasks, which may depend on those that it has."""
        self._dependents |= {name: [] for name in tasks}
        for name, task in tasks.items():
            awaited = [dep for dep in task.deps if dep not in self._passed] if self._passed else task.deps
            self._waiting_for[name] = len(awaited)
            for dep in awaited:
                self._dependents[dep].append(name)
            if not awaited:
                self._released.append(name)

    def take(self) -> list[str]:
        released, self._released = self._released, []
        return released

    def passed(self, name: str) -> None:
        self._passed.add(name)
        for dependent in self._dependents[name]:
            self._waiting_for[dependent] -= 1
            if not self._waiting_for[dependent]:
                self._released.append(dependent)


class Queue:
    """Admits misses in order of priority, while their cpus and memory fit.

    Nothing overtakes a task that waits for room, so large tasks do not starve. A task that is
    larger than the machine runs alone.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._waiting: list[tuple[Priority, int, str, Capacity]] = []
        self._admitted: dict[str, Capacity] = {}
        self._arrivals = 0

    def add(self, task: Task, priority: Priority) -> None:
        self._arrivals += 1
        demand = Capacity(task.recipe.cpus, task.recipe.memory)
        heapq.heappush(self._waiting, (priority, self._arrivals, task.name, demand))

    def admit(self) -> str | None:
        if not self._waiting:
            return None
        *_, name, demand = self._waiting[0]
        totals = map(sum, zip(demand, *self._admitted.values(), strict=True))
        if self._admitted and any(total > room for total, room in zip(totals, self._capacity, strict=True)):
            return None
        heapq.heappop(self._waiting)
        self._admitted[name] = demand
        return name

    def release(self, name: str) -> None:
        del self._admitted[name]
