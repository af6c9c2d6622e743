"""How a run went: its critical path, where its time went, and its graph at a size that can be read."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from keyrun.model.results import Source, Status

Graph = Mapping[str, Sequence[str]]
"""Each task's dependencies, which come before it."""

PhaseName = Literal["fetching", "planning", "waiting", "preparing", "running", "signing", "concluding"]

_STAGES: tuple[PhaseName, ...] = ("waiting", "preparing", "running", "signing")


class Made(NamedTuple):
    """A task that was no hit. With no execution, it has no times."""

    status: Status
    source: Source | None = None
    leased_at: float | None = None
    started_at: float | None = None
    """By the clock of its worker. The other two are by that of the records."""
    duration_s: float | None = None
    recorded_at: float | None = None
    cpu_s: float | None = None


class Span(NamedTuple):
    """In seconds from the push, or with none from the start of the run."""

    task: str
    status: Status
    source: Source | None
    duration_s: float
    """A joined execution may have begun before this run could use it, so its span may be shorter."""
    critical: bool
    ready_s: float
    leased_s: float
    started_s: float
    ended_s: float
    signed_s: float


class Phase(NamedTuple):
    name: PhaseName
    seconds: float


class Node(NamedTuple):
    kind: Literal["task", "hits", "more"]
    task: str | None
    tasks: int
    status: Status | None
    """None for a task that waits for its dependencies, and for `more`."""
    duration_s: float | None
    critical: bool


class Edge(NamedTuple):
    """Between positions in the list of nodes. It may pass through tasks that are collapsed."""

    source: int
    target: int
    critical: bool


class Course:
    def __init__(self, graph: Graph, misses: Mapping[str, Made], zero: float, planned_at: float) -> None:
        self._graph = graph
        self._misses = misses
        self._times: dict[str, tuple[float, ...]] = {}
        ends: dict[str, tuple[float, str | None]] = {}
        last_awaited: dict[str, str | None] = {}
        start: tuple[float, str | None] = planned_at - zero, None
        for name, deps in graph.items() if misses else ():
            ready = start
            for dep in deps:
                if (end := ends.get(dep)) and end[0] >= ready[0]:
                    ready = end
            if (made := misses.get(name)) and made.recorded_at is not None:
                self._times[name] = times = _times(made, made.recorded_at - zero, zero, ready[0])
                last_awaited[name], ends[name] = ready[1], (times[-1], name)
            elif ready[1]:  # a hit passes on the time at which its key became known
                ends[name] = ready
        self.critical_path: list[str] = []
        """The task that ended last, after the one that it waited for last, and so on back."""
        step = max(reversed(self._times), key=lambda name: self._times[name][-1], default=None)
        while step:
            self.critical_path.append(step)
            step = last_awaited[step]
        self.critical_path.reverse()
        self._critical = set(self.critical_path)

    @property
    def executed(self) -> int:
        return len(self._times)

    def phases(self, first: Sequence[tuple[PhaseName, float]], last: tuple[PhaseName, float]) -> list[Phase]:
        """Along the critical path. `first` and `last` say when the others ended. The sum is the time of `last`."""
        steps = [step for name in self.critical_path for step in zip(_STAGES, self._times[name][1:], strict=True)]
        spent: dict[PhaseName, float] = {}
        now = 0.0
        for name, end in (*first, *steps, last):
            end = min(max(now, end), last[1])
            spent[name], now = spent.get(name, 0) + end - now, end
        return [Phase(name, round(seconds, 3)) for name, seconds in spent.items() if round(seconds, 3)]

    def spans(self, limit: int) -> list[Span]:
        chosen = sorted(self._most_telling(self._times, limit), key=lambda name: self._times[name][1])
        spans = []
        for name in chosen:
            made, times = self._misses[name], (round(each, 3) for each in self._times[name])
            took = round(made.duration_s or 0, 3)
            spans.append(Span(name, made.status, made.source, took, name in self._critical, *times))
        return spans

    def collapsed(self, hits: Container[str], limit: int) -> tuple[list[Node], list[Edge]]:
        """All hits become one node, and so do the tasks past the limit. An edge that others imply is left out."""
        others = [name for name in self._graph if name not in hits]
        chosen = set(self._most_telling(others, limit))
        nodes = [Node("hits", None, n, "PASSED", None, False)] if (n := len(self._graph) - len(others)) else []
        of_hits = len(nodes)
        above = [0] * of_hits
        nearest: dict[str, int] = {}
        """Both hold sets of nodes, as bits."""
        pairs = []
        for name, deps in self._graph.items() if chosen else ():
            sources = of_hits if name in hits else 0
            for dep in deps:
                sources |= nearest.get(dep, 0)
            if name in chosen:
                direct, implied = [n for n in range(len(nodes)) if sources >> n & 1], 0
                for n in direct:
                    implied |= above[n]
                pairs += [(n, len(nodes)) for n in direct if not implied >> n & 1]
                above.append(sources | implied)
                sources, made = 1 << len(nodes), self._misses.get(name)
                status, took = (made.status, made.duration_s) if made else (None, None)
                nodes.append(Node("task", name, 1, status, took and round(took, 3), name in self._critical))
            nearest[name] = sources
        if rest := len(others) - len(chosen):
            nodes.append(Node("more", None, rest, None, None, False))
        steps = set(pairwise(n for n, node in enumerate(nodes) if node.critical))
        return nodes, [Edge(*pair, pair in steps) for pair in pairs]

    def _most_telling(self, names: Iterable[str], limit: int) -> list[str]:
        def rank(name: str) -> tuple[bool, bool, bool, float]:
            made = self._misses.get(name)
            status, took = (made.status, made.duration_s or 0) if made else (None, -1)
            return name not in self._critical, status != "FAILED", status != "RUNNING", -took

        return sorted(names, key=rank)[:limit]


def _times(made: Made, signed: float, zero: float, ready: float) -> tuple[float, ...]:
    """They never go back, though a worker's clock may be wrong, and a joined execution older than this run."""
    took = made.duration_s or 0
    started = min((made.started_at or 0) - zero, signed - took)
    leased = started if made.leased_at is None else made.leased_at - zero
    started = max(started, leased)
    signed = max(signed, ready)
    return ready, *(min(max(each, ready), signed) for each in (leased, started, started + took)), signed
