"""A run, explained: what it cost and saved, its graph, where its time went, and its tasks a page at a time."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from keyrun.admission.prices import usd
from keyrun.local.failures import BLAMED, Failure, failure_of
from keyrun.local.view import RunView
from keyrun.model.ids import Key
from keyrun.model.results import ActiveTask, Reason, Source, Status, Verdict
from keyrun.model.trust import Tier
from keyrun.plan.course import Course, Edge, Made, Node, Phase, PhaseName, Span
from keyrun.store.courses import Shown, Written

MAX_FAILURES = 10
MAX_NODES = 30
MAX_SPANS = 30
MAX_ACTIVE = 50
PAGE = 50


@dataclass(frozen=True)
class Overview:
    run: str
    counts: dict[str, int]
    """Those of the run, with `running` and `waiting`."""
    elapsed_s: float
    """From the push, where there was one."""
    vcpu_seconds: float
    usd: float
    saved_s: float
    saved_usd: float
    """What the executions took that its hits reuse."""
    failures: list[Failure]
    """The most pressing, with the tasks last that passed and are flaky."""
    failure_count: int
    active: list[ActiveTask]
    critical_path: list[str]
    nodes: list[Node]
    edges: list[Edge]
    phases: list[Phase]
    spans: list[Span]
    executed: int
    """How many tasks have a span. Only the most telling are listed."""


class TaskRow(NamedTuple):
    task: str
    kind: str
    status: Status
    source: Source | None
    verdict: Verdict
    message: str | None
    key: Key | None
    reasons: tuple[Reason, ...]
    duration_s: float | None
    tier: Tier | None
    worker: str | None
    """All three are of the execution that gave the result. A hit's was in an earlier run."""


@dataclass(frozen=True)
class TaskTable:
    run: str
    total: int
    tasks: list[TaskRow]


def overview(view: RunView) -> Overview:
    run, planned = view.run, view.planned
    hit_rows, misses = view.courses.hits(run), view.courses.misses(run)
    hits = {row[0] for row in hit_rows}
    counts, (vcpu_seconds, cost) = _counts(len(hits), misses), view.cost(misses)
    zero = min(view.pushed_at or run.started_at, run.started_at)
    ended_at = view.ended_at or max((made.recorded_at or zero for made in misses.values()), default=zero)
    for name, made in misses.items():
        if made.status == "CANCELED" and made.duration_s and made.recorded_at is None:  # no worker has reported it
            began = ended_at - made.duration_s
            misses[name] = Made(made.status, None, began, began, made.duration_s, ended_at)
    active = sorted(view.active, key=lambda each: each.status != "RUNNING")
    for each in active:
        if each.task not in hits and each.task not in misses:
            since = view.running_since.get(each.task)
            times = (since, since, max(0, ended_at - since), ended_at) if since else ()
            misses[each.task] = Made(each.status, None, *times)
            counts["running"] += each.status == "RUNNING"
    graph = {**planned.graph, **dict.fromkeys(sorted((hits | misses.keys()) - planned.graph.keys()), ())}
    counts["waiting"] = len(graph) - counts["tasks"] - counts["running"] if view.is_unfinished else 0
    counts["tasks"] = len(graph)
    planned_at = planned.planned_at or (run.started_at if graph else ended_at)
    course = Course(graph, misses, zero, planned_at)
    first: list[tuple[PhaseName, float]] = [("fetching", run.started_at - zero), ("planning", planned_at - zero)]
    last: PhaseName = "waiting" if counts["waiting"] or (run.status == "CANCELED" and graph) else "concluding"
    saved_usd = usd(sum(row[3] or 0 for row in hit_rows))
    saved_usd += view.rates.of_processor_time(sum(row[2] or 0 for row in hit_rows if row[3] is None))
    return Overview(
        run.id, counts, round(ended_at - zero, 3), vcpu_seconds, cost, round(sum(row[1] or 0 for row in hit_rows), 3),
        saved_usd, *_failures(view), active[:MAX_ACTIVE], course.critical_path, *course.collapsed(hits, MAX_NODES),
        course.phases(first, (last, ended_at - zero)), course.spans(MAX_SPANS), course.executed,
    )  # fmt: skip


def task_table(view: RunView, shown: Shown = "all", name: str = "", offset: int = 0, limit: int = PAGE) -> TaskTable:
    """Of the tasks that have ended: failures, then the others that were executed, the longest first, and hits last."""
    total, found = view.courses.page(view.run, shown, name, offset, limit)
    return TaskTable(view.run.id, total, [task_row(view, each) for each in found])


def task_row(view: RunView, written: Written) -> TaskRow:
    task = written.task
    own = task.task, task.kind, task.status, task.source, task.verdict, task.message, task.key, task.reasons
    return TaskRow(*own, written.duration_s, written.tier, view.writer_of(written))


def _failures(view: RunView) -> tuple[list[Failure], int]:
    tasks = view.session.store.history.with_verdicts(view.run, BLAMED)
    tasks.sort(key=lambda task: (task.status != "FAILED", BLAMED.index(task.verdict)))
    return [view.pointed(failure_of(view.session, view.run, task)) for task in tasks[:MAX_FAILURES]], len(tasks)


def _counts(hits: int, misses: dict[str, Made]) -> dict[str, int]:
    sources = Counter(made.source for made in misses.values())
    statuses = Counter(made.status.lower() for made in misses.values())
    counts = {"tasks": hits + len(misses), "hit": hits, "joined": sources["joined"], "ran": sources["ran"]}
    return counts | {name: statuses[name] for name in ("failed", "skipped", "canceled", "running")}
