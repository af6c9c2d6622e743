"""Advice on waiting for runners."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from keyrun.forge.actions_values import Run
from keyrun.insights.runner_names import lasting_name
from keyrun.insights.tallies import covered_s, spread
from keyrun.insights.values import Advice, Numbers
from keyrun.insights.window import Placed, Window
from keyrun.model.units import format_span
from keyrun.model.wording import counted

ENOUGH_JOBS = 5
LONG_WAIT_S = 300
LONE_WAIT_S = 120
LONE_SHARE = 0.25

Labels = tuple[str, ...]


class _Queue:
    def __init__(self) -> None:
        self.made, self.waits = array("d"), array("q")
        self.runners: set[str] = set()
        """Up to two. Any that is not one own machine counts as both."""
        self.never_ran = self.queued = self.longest_queued_s = 0


class QueueAdviser:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._queues: defaultdict[Labels, _Queue] = defaultdict(_Queue)
        self._busy = defaultdict[str, tuple["array[float]", "array[float]"]](lambda: (array("d"), array("d")))

    def add(self, run: Run, jobs: list[Placed]) -> None:
        for job, judgement, place in jobs:
            queue = self._queues[_key(job.labels)]
            queue.never_ran += judgement.cause == "no_runner"
            if not job.was_picked_up:
                continue
            queue.made.append(job.created_at)
            queue.waits.append(job.wait_s)
            is_lasting = place.side == "own" and not place.is_fleeting
            runner = lasting_name(job.runner)
            if len(queue.runners) < 2:
                queue.runners |= {runner} if is_lasting else {"", " "}
            if is_lasting:
                self._busy[runner][0].append(job.started_at)
                self._busy[runner][1].append(job.ended_at)

    def advice(self) -> Iterator[Advice]:
        for job in self._window.queued:
            if (waited_s := round(self._known_until - job.created_at)) > LONG_WAIT_S:
                queue = self._queues[_key(job.labels)]
                queue.queued, queue.longest_queued_s = queue.queued + 1, max(queue.longest_queued_s, waited_s)
        for labels, queue in sorted(self._queues.items()):
            if lone := self._lone(labels, queue):
                yield lone
            if long := self._long(labels, queue, is_explained=lone is not None):
                yield long

    @property
    def _known_until(self) -> float:
        return self._window.synced_at or self._window.now

    def _lone(self, labels: Labels, queue: _Queue) -> Advice | None:
        if len(queue.runners) != 1 or len(queue.waits) < ENOUGH_JOBS:
            return None
        (runner,), p95 = queue.runners, spread(queue.waits).p95 or 0
        if p95 <= LONE_WAIT_S or set(self._able(labels)) - {runner}:
            return None
        starts, ends = map(sorted, self._busy[runner])
        # Another job ended on it while this one waited.
        behind = sum(
            wait > 0 and bisect_right(ends, made + wait) > bisect_right(ends, made)
            for made, wait in zip(queue.made, queue.waits, strict=True)
        )
        if behind < LONE_SHARE * len(queue.waits):
            return None
        busy = min(1, covered_s(starts, ends) / (self._window.now - self._window.since))
        message = (
            f"{runner} is the only runner for {_shown(labels)}: {behind:,} of {len(queue.waits):,} jobs waited "
            f"behind another, and p95 of the wait is {format_span(p95)}. Add a runner, or move some jobs."
        )
        numbers: Numbers = {"runner": runner, "jobs": len(queue.waits), "jobs_behind_another": behind}
        return Advice(
            "lone_runner", message, numbers | {"wait_p95_s": p95, "busy_share": round(busy, 4)}, self._window.name
        )

    def _long(self, labels: Labels, queue: _Queue, *, is_explained: bool) -> Advice | None:
        p50, p95 = (each or 0 for each in spread(queue.waits))
        said = []
        if len(queue.waits) >= ENOUGH_JOBS and p95 > LONG_WAIT_S and not is_explained:
            said.append(f"p95 of the wait is {format_span(p95)} over {counted(len(queue.waits), 'job')}")
        if queue.never_ran:
            said.append(f"no runner took {counted(queue.never_ran, 'job')}")
        if queue.queued:
            said.append(f"{counted(queue.queued, 'job')} queued now, for up to {format_span(queue.longest_queued_s)}")
        if not said:
            return None
        if self._window.places.kind_of(labels):
            step = "See whether the account is at its limit of concurrent jobs."
        elif self._window.facts.runners is not None and not self._able(labels):
            step = "No listed runner that has these labels is online."
        else:
            step = "Add runners with these labels, and check that they stay online."
        numbers: Numbers = {"labels": _shown(labels), "jobs": len(queue.waits), "wait_p50_s": p50, "wait_p95_s": p95}
        numbers |= {"never_ran": queue.never_ran, "queued": queue.queued, "longest_queued_s": queue.longest_queued_s}
        return Advice(
            "long_waits", f"Jobs for {_shown(labels)} wait long: {'; '.join(said)}. {step}", numbers, self._window.name
        )

    def _able(self, labels: Labels) -> list[str]:
        online = (each for each in self._window.facts.runners or () if each.status != "offline")
        return [lasting_name(each.name) for each in online if set(labels) <= set(_key(each.labels))]


def _key(labels: Labels) -> Labels:
    return tuple(sorted(map(str.lower, labels)))


def _shown(labels: Labels) -> str:
    return ", ".join(labels) or "a runner group"
