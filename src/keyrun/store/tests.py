"""Each test's record. A repository is named by the git folder that its worktrees share."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keyrun.db.protocol import Records
from keyrun.model.task import unsharded

DECAY = 0.98
"""Each run weighs this much of the next, so a mended test's score halves in 35 runs."""
KEPT_S = 90 * 24 * 3600
_MAX_ID = 2000
"""Bytes. PostgreSQL cannot index much more."""


class TestRun(NamedTuple):
    test_id: str
    failed: bool
    duration_s: float | None


class TestRecord(NamedTuple):
    task: str
    """Without the number of its shard."""
    test_id: str
    runs: int
    failures: int
    flakes: int
    duration_s: float | None
    recent_runs: float
    recent_failures: float
    recent_flakes: float

    @property
    def flaky_score(self) -> float:
        return round(min(1.0, self.recent_flakes / self.recent_runs), 3)


class TestHistory:
    def __init__(self, db: Records) -> None:
        self._db = db

    def add_runs(self, repository: str, task: str, runs: Iterable[TestRun]) -> None:
        now, group = time.time(), unsharded(task)
        kept = (run for run in runs if len(run.test_id.encode(errors="replace")) <= _MAX_ID)
        self._db.executemany(
            f"""INSERT INTO tests AS old VALUES (?, ?, ?, ?, 1, ?, 0, ?, 1, ?, 0, ?)
                ON CONFLICT (repository, task, test_id) DO UPDATE SET
                    shard = excluded.shard, runs = old.runs + 1, failures = old.failures + excluded.failures,
                    duration_s = coalesce(excluded.duration_s, old.duration_s),
                    recent_runs = old.recent_runs * {DECAY} + 1,
                    recent_failures = old.recent_failures * {DECAY} + excluded.failures,
                    recent_flakes = old.recent_flakes * {DECAY}, seen_at = excluded.seen_at""",
            [(repository, group if name else task, name, task, bad, took, bad, now) for name, bad, took in kept],
        )

    def add_flakes(self, repository: str, task: str, flakes: Mapping[str, int]) -> None:
        self._db.executemany(
            """UPDATE tests SET flakes = flakes + ?4, recent_flakes = recent_flakes + ?4
               WHERE repository = ?1 AND task = ?2 AND test_id = ?3""",
            [(repository, unsharded(task) if name else task, name, count) for name, count in flakes.items()],
        )

    def ever_failed_in(self, repository: str, task: str) -> list[str]:
        query = """SELECT test_id FROM tests
                   WHERE repository = ? AND task = ? AND shard = ? AND failures > 0 AND test_id != '' """
        return [name for (name,) in self._db.execute(query, (repository, unsharded(task), task))]

    def of_tests(self, repository: str, task: str | None = None) -> list[TestRecord]:
        return self._select("test_id != '' AND ?2 IN ('', task)", repository, unsharded(task or ""))

    def of_tasks(self, repository: str) -> dict[str, TestRecord]:
        """Each task and shard as a whole."""
        return {record.task: record for record in self._select("test_id = ''", repository)}

    def durations(self, repository: str) -> dict[str, float | None]:
        """Of each task and shard as a whole."""
        query = "SELECT task, duration_s FROM tests WHERE repository = ? AND test_id = ''"
        return dict(self._db.execute(query, (repository,)).fetchall())

    def forget_old(self) -> None:
        self._db.execute("DELETE FROM tests WHERE seen_at < ?", (time.time() - KEPT_S,))

    def _select(self, condition: str, *values: str) -> list[TestRecord]:
        query = f"SELECT {', '.join(TestRecord._fields)} FROM tests WHERE repository = ?1 AND {condition}"
        return [TestRecord(*row) for row in self._db.execute(query, values)]
