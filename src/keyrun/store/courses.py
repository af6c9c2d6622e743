"""Reading how runs went: when each task's result was made, by whom, and why it was not a hit."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Literal, NamedTuple

from keyrun.db.protocol import Records
from keyrun.model.ids import GitId, Key
from keyrun.model.results import Reason, Source, Status, TaskRun, Verdict
from keyrun.model.times import DAY_S
from keyrun.model.trust import Tier
from keyrun.plan.course import Graph, Made
from keyrun.store.history import RunRecord, task_from
from keyrun.store.results import decode_column

Shown = Literal["all", "failed", "misses", "hits"]

RUNS_SEARCHED = 2000
MISSES_READ = 5_000

_SHOWN: dict[Shown, str] = {
    "all": "1 = 1",
    "failed": "t.status = 'FAILED'",
    "misses": "coalesce(t.source, '') != 'hit'",
    "hits": "t.source = 'hit'",
}
_WITH_EXECUTIONS = "run_tasks t LEFT JOIN executions e ON e.id = t.execution"
_DURATION = "coalesce(e.duration_s, t.duration_s)"
_TELLING_FIRST = """CASE WHEN t.status = 'FAILED' THEN 0 WHEN t.source = 'hit' THEN 3 WHEN t.source IS NULL THEN 2
                    ELSE 1 END, coalesce(t.duration_s, 0) DESC, t.task"""


class Among(NamedTuple):
    """Which runs belong together: a checkout's on one machine, a repository's on a server."""

    column: Literal["checkout", "repository"]
    value: str


class Planned(NamedTuple):
    session: str
    checkout: str
    planned_at: float | None
    graph: Graph


class Written(NamedTuple):
    task: TaskRun
    tier: Tier | None
    worker: str | None
    duration_s: float | None
    """Of its execution, which for a hit is an earlier run's."""


class Earlier(NamedTuple):
    number: int
    run: str
    checkout: str
    commit: GitId | None
    started_at: float
    status: Status
    source: Source | None
    verdict: Verdict
    key: Key | None
    duration_s: float | None


class Miss(NamedTuple):
    source: Source | None
    reasons: list[Reason]
    duration_s: float


class DayTotal(NamedTuple):
    """Of some runs that began on one day since 1970, in UTC."""

    day: int
    with_tasks: int
    """How many of them had any."""
    hit: int
    joined: int
    ran: int


def total_of(started_at: float, counts: Mapping[str, int] | None) -> DayTotal:
    tasks, hit, joined, ran = ((counts or {}).get(name, 0) for name in ("tasks", "hit", "joined", "ran"))
    return DayTotal(int(started_at // DAY_S), int(tasks > 0), hit, joined, ran)


class Courses:
    def __init__(self, db: Records) -> None:
        self._db = db

    def planned(self, run: RunRecord) -> Planned:
        """A run that an older release recorded has no graph."""
        query = """SELECT session, checkout, planned_at, tasks FROM runs LEFT JOIN graphs ON graphs.id = graph
                   WHERE number = ?"""
        session, checkout, planned_at, tasks = self._db.execute(query, (run.number,)).fetchone()
        return Planned(session, checkout, planned_at, decode_column(tasks or "{}"))

    def hits(self, run: RunRecord) -> list[tuple[str, float | None, float | None, int | None]]:
        """Each with its execution's duration, processor time and, on a server, cost."""
        query = f"SELECT t.task, e.duration_s, cpu_s, cost FROM {_WITH_EXECUTIONS} WHERE run = ? AND {_SHOWN['hits']}"
        return self._db.execute(query, (run.number,)).fetchall()

    def misses(self, run: RunRecord) -> dict[str, Made]:
        query = f"""SELECT t.task, t.status, source, leased_at, started_at, {_DURATION}, recorded_at, cpu_s
                    FROM {_WITH_EXECUTIONS} WHERE run = ? AND {_SHOWN["misses"]}"""
        return {row[0]: Made._make(row[1:]) for row in self._db.execute(query, (run.number,))}

    def page(self, run: RunRecord, shown: Shown, name: str, offset: int, limit: int) -> tuple[int, list[Written]]:
        """With the number of tasks on all pages. `name` is any part of theirs, in any case."""
        where, values = f"run = ? AND {_SHOWN[shown]}", list[object]([run.number])
        if name:
            where += " AND replace(lower(t.task), lower(?), '') != lower(t.task)"
            values.append(name)
        (total,) = self._db.execute(f"SELECT count(*) FROM run_tasks t WHERE {where}", values).fetchone()
        chosen = f"SELECT t.task FROM run_tasks t WHERE {where} ORDER BY {_TELLING_FIRST} LIMIT ? OFFSET ?"
        return total, self._written(run, f"t.task IN ({chosen})", *values, limit, offset)

    def one(self, run: RunRecord, task: str) -> Written | None:
        return next(iter(self._written(run, "t.task = ?", task)), None)

    def of_task(self, among: Among, task: str, limit: int, *, before: int = 2**62) -> list[Earlier]:
        query = f"""SELECT number, id, checkout, commit_id, started_at, t.status, source, verdict, key, t.duration_s
                    FROM (SELECT number, id, checkout, commit_id, started_at FROM runs
                          WHERE {among.column} = ? AND number < ? ORDER BY number DESC LIMIT {RUNS_SEARCHED}) AS recent
                    JOIN run_tasks t ON run = number AND task = ? ORDER BY number DESC LIMIT ?"""
        return [Earlier(*row) for row in self._db.execute(query, (among.value, before, task, limit))]

    def totals_since(self, among: Among, since: float) -> list[DayTotal]:
        """One for each run."""
        query = f"SELECT started_at, counts FROM runs WHERE {among.column} = ? AND started_at >= ?"
        rows = self._db.execute(query, (among.value, since))
        return [total_of(at, decode_column(counts)) for at, counts in rows if counts]

    def misses_since(self, among: Among, since: float) -> Iterator[dict[str, Miss]]:
        """Run by run, the newest first, by task."""
        query = f"""SELECT number, task, source, reasons, t.duration_s FROM runs JOIN run_tasks t ON run = number
                    WHERE {among.column} = ? AND started_at >= ? AND reasons IS NOT NULL
                    ORDER BY number DESC LIMIT {MISSES_READ}"""
        for _, rows in groupby(self._db.execute(query, (among.value, since)), key=lambda row: row[0]):
            yield {
                task: Miss(source, [Reason(*reason) for reason in decode_column(reasons)], duration_s or 0)
                for _, task, source, reasons, duration_s in rows
            }

    def _written(self, run: RunRecord, condition: str, *values: object) -> list[Written]:
        columns = ", ".join(f"t.{name}" for name in TaskRun._fields)
        query = f"""SELECT {columns}, tier, worker, {_DURATION} FROM {_WITH_EXECUTIONS}
                    WHERE run = ? AND {condition} ORDER BY {_TELLING_FIRST}"""
        return [Written(task_from(row[:-3]), *row[-3:]) for row in self._db.execute(query, (run.number, *values))]
