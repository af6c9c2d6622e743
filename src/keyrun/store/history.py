"""Runs, and what each task did in them. A checkout is named by its git folder."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keyrun.db.protocol import Records, marks
from keyrun.model.ids import GitId, Key, digest_of
from keyrun.model.results import Blame, Reason, Status, TaskRun, Verdict
from keyrun.model.task import Kind
from keyrun.store.results import decode_column

RUNS_KEPT = 200
"""For each checkout."""

_RUN_COLUMNS = "number, id, commit_id, tree, targets, status, counts, started_at, duration_s, session"
_TASK_COLUMNS = ", ".join(TaskRun._fields)
_TASK_UPDATES = ", ".join(f"{name} = excluded.{name}" for name in TaskRun._fields[1:])
_REASONS = TaskRun._fields.index("reasons")


class RunRecord(NamedTuple):
    number: int
    id: str
    commit: GitId | None
    """None for a working tree."""
    tree: GitId
    targets: list[str]
    status: Status
    counts: dict[str, int] | None
    """None until the run has ended in an orderly way."""
    started_at: float
    duration_s: float | None


class Latest(NamedTuple):
    """A task's latest pass or failure."""

    key: Key
    failed: bool
    duration_s: float | None


class Use(NamedTuple):
    task: str
    kind: Kind


class History:
    def __init__(self, db: Records, is_alive: Callable[[str], bool]) -> None:
        self._db = db
        self._is_alive = is_alive

    def begin(
        self, checkout: str, session: str, commit: GitId | None, tree: GitId, targets: Sequence[str]
    ) -> RunRecord:
        run_id, now = f"r-{os.urandom(5).hex()}", time.time()
        self._db.execute(
            """INSERT INTO runs (id, checkout, session, commit_id, tree, targets, status, started_at)
               VALUES (?, ?, ?, ?, ?, ?, 'RUNNING', ?)""",
            (run_id, checkout, session, commit, tree, json.dumps(targets), now),
        )
        (number,) = self._db.execute("SELECT number FROM runs WHERE id = ?", (run_id,)).fetchone()
        return RunRecord(number, run_id, commit, tree, list(targets), "RUNNING", None, now, None)

    def set_graph(self, run: RunRecord, graph: Mapping[str, Sequence[str]], planned_at: float) -> None:
        """In a transaction. The first `planned_at` stays."""
        text = json.dumps(graph, separators=(",", ":"))
        digest = digest_of(text.encode())
        if not self._db.execute("SELECT 1 FROM graphs WHERE id = ?", (digest,)).fetchall():
            self._db.execute("INSERT INTO graphs VALUES (?, ?)", (digest, text))
        query = "UPDATE runs SET graph = ?, planned_at = coalesce(planned_at, ?) WHERE number = ?"
        self._db.execute(query, (digest, planned_at, run.number))

    def add_tasks(self, run: RunRecord, tasks: Sequence[TaskRun]) -> None:
        self._db.executemany(
            f"""INSERT INTO run_tasks (run, {_TASK_COLUMNS}) VALUES (?{", ?" * len(TaskRun._fields)})
                ON CONFLICT (run, task) DO UPDATE SET {_TASK_UPDATES}""",
            [(run.number, *task[:_REASONS], _encode(task.reasons), *task[_REASONS + 1 :]) for task in tasks],
        )

    def set_latest(self, checkout: str, tasks: Sequence[TaskRun]) -> None:
        self._db.executemany(
            """INSERT INTO latest_tasks VALUES (?, ?, ?, ?, ?) ON CONFLICT (checkout, task) DO UPDATE
               SET key = excluded.key, failed = excluded.failed,
                   duration_s = coalesce(excluded.duration_s, latest_tasks.duration_s)""",
            [(checkout, task.task, task.key, task.failure_kind is not None, task.duration_s) for task in tasks],
        )

    def end(self, run: RunRecord, status: Status, counts: Mapping[str, int]) -> None:
        self._db.execute(
            "UPDATE runs SET status = ?, counts = ?, duration_s = ? WHERE number = ?",
            (status, json.dumps(counts), time.time() - run.started_at, run.number),
        )

    def forget_old(self, checkout: str) -> None:
        query = "SELECT number, session, started_at FROM runs WHERE checkout = ? ORDER BY number DESC LIMIT -1 OFFSET ?"
        for number, session, started_at in self._db.execute(query, (checkout, RUNS_KEPT)).fetchall():
            if not self._is_alive(session):
                # A hit's only record of use is its row in a run, so that is handed over first.
                self._db.execute(
                    """UPDATE executions SET used_at = ? WHERE used_at < ?
                       AND id IN (SELECT execution FROM run_tasks WHERE run = ?)""",
                    (started_at, started_at, number),
                )
                self._db.execute("DELETE FROM run_tasks WHERE run = ?", (number,))
                self._db.execute("DELETE FROM runs WHERE number = ?", (number,))
                self._db.execute("DELETE FROM graphs WHERE id NOT IN (SELECT graph FROM runs WHERE graph IS NOT NULL)")

    def latest(self, checkout: str) -> dict[str, Latest]:
        query = "SELECT task, key, failed, duration_s FROM latest_tasks WHERE checkout = ?"
        rows = self._db.execute(query, (checkout,))
        return {task: Latest(key, bool(failed), duration_s) for task, key, failed, duration_s in rows}

    def runs(self, checkout: str, limit: int) -> list[RunRecord]:
        query = f"SELECT {_RUN_COLUMNS} FROM runs WHERE checkout = ? ORDER BY number DESC LIMIT ?"
        return [self._run(row) for row in self._db.execute(query, (checkout, limit))]

    def run(self, run_id: str) -> RunRecord | None:
        row = self._db.execute(f"SELECT {_RUN_COLUMNS} FROM runs WHERE id = ?", (run_id,)).fetchone()
        return self._run(row) if row else None

    def latest_run_of(self, checkout: str, task: str) -> RunRecord | None:
        query = f"""SELECT {_RUN_COLUMNS} FROM runs WHERE checkout = ?
                    AND EXISTS (SELECT 1 FROM run_tasks WHERE run = number AND task = ?)
                    ORDER BY number DESC LIMIT 1"""
        row = self._db.execute(query, (checkout, task)).fetchone()
        return self._run(row) if row else None

    def tasks(self, run: RunRecord, *, with_hits: bool = True) -> dict[str, TaskRun]:
        which = "run = ?" if with_hits else "run = ? AND coalesce(source, '') != 'hit'"
        rows = self._db.execute(f"SELECT {_TASK_COLUMNS} FROM run_tasks WHERE {which} ORDER BY task", (run.number,))
        return {task.task: task for task in map(task_from, rows)}

    def with_verdicts(self, run: RunRecord, verdicts: Sequence[Verdict]) -> list[TaskRun]:
        query = f"SELECT {_TASK_COLUMNS} FROM run_tasks WHERE run = ? AND verdict IN ({marks(verdicts)})"
        return sorted(map(task_from, self._db.execute(query, (run.number, *verdicts))))

    def task(self, run: RunRecord, name: str) -> TaskRun | None:
        query = f"SELECT {_TASK_COLUMNS} FROM run_tasks WHERE run = ? AND task = ?"
        row = self._db.execute(query, (run.number, name)).fetchone()
        return task_from(row) if row else None

    def set_blame(self, run: RunRecord, task: str, blame: Blame) -> None:
        query = "UPDATE run_tasks SET blame = ? WHERE run = ? AND task = ?"
        self._db.execute(query, (json.dumps(blame._asdict()), run.number, task))

    def blame(self, run: RunRecord, task: str) -> Blame:
        (text,) = self._db.execute(
            "SELECT blame FROM run_tasks WHERE run = ? AND task = ?", (run.number, task)
        ).fetchone()
        return Blame(**decode_column(text or "{}"))

    def passes_used(self, checkout: str) -> dict[Key, Use]:
        query = """SELECT DISTINCT key, task, kind FROM runs JOIN run_tasks ON run = number
                   WHERE checkout = ? AND run_tasks.status = 'PASSED'"""
        return {key: Use(task, kind) for key, task, kind in self._db.execute(query, (checkout,))}

    def _run(self, row: tuple[Any, ...]) -> RunRecord:
        number, run_id, commit, tree, targets, status, counts, started_at, duration_s, session = row
        if status == "RUNNING" and not self._is_alive(session):
            now = self._db.execute(f"SELECT {_RUN_COLUMNS} FROM runs WHERE number = ?", (number,)).fetchone()
            if now and now != row:  # it has ended since the row was read
                return self._run(now)
            status = "CANCELED"
        counts = decode_column(counts) if counts else None
        return RunRecord(number, run_id, commit, tree, decode_column(targets), status, counts, started_at, duration_s)


def task_from(row: tuple[Any, ...]) -> TaskRun:
    reasons = tuple(Reason(*reason) for reason in decode_column(row[_REASONS] or "[]"))
    task = TaskRun(*row)
    return task._replace(reasons=reasons, flaky=bool(task.flaky))


def _encode(reasons: tuple[Reason, ...]) -> str | None:
    return json.dumps(reasons) if reasons else None
