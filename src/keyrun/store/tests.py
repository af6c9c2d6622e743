"""Each test's record. A repository is named by the git folder that its worktrees share."""

import sqlite3
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keyrun.model.task import unsharded

DECAY = 0.98
"""Each run weighs this much of the next, so a mended test's score halves in 35 runs."""
KEPT_S = 90 * 24 * 3600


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
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add_runs(self, repository: str, task: str, runs: Iterable[TestRun]) -> None:
        now, group = time.time(), unsharded(task)
        self._db.executemany(
            f"""INSERT INTO tests VALUES (?1, ?2, ?3, ?4, 1, ?5, 0, ?6, 1, ?5, 0, ?7)
                ON CONFLICT (repository, task, test_id) DO UPDATE SET
                    shard = ?4, runs = runs + 1, failures = failures + ?5, duration_s = coalesce(?6, duration_s),
                    recent_runs = recent_runs * {DECAY} + 1, recent_failures = recent_failures * {DECAY} + ?5,
                    recent_flakes = recent_flakes * {DECAY}, seen_at = ?7""",
            [(repository, group if name else task, name, task, failed, took, now) for name, failed, took in runs],
        )

    def add_flakes(self, repository: str, task: str, flakes: Mapping[str, int]) -> None:
        self._db.executemany(
            """UPDATE tests SET flakes = flakes + ?4, recent_flakes = recent_flakes + ?4
               WHERE repository = ?1 AND task = ?2 AND test_id = ?3""",
            [(repository, unsharded(task) if name else task, name, count) for name, count in flakes.items()],
        )

    def ever_failed_in(self, repository: str, task: str) -> list[str]:
        query = (
            "SELECT test_id FROM tests WHERE repository = ? AND task = ? AND shard = ? AND failures AND test_id != ''"
        )
        return [name for (name,) in self._db.execute(query, (repository, unsharded(task), task))]

    def of_tests(self, repository: str, task: str | None = None) -> list[TestRecord]:
        return self._select("test_id != '' AND (?2 IS NULL OR task = ?2)", repository, task and unsharded(task))

    def of_tasks(self, repository: str) -> dict[str, TestRecord]:
        """Each task and shard as a whole."""
        return {record.task: record for record in self._select("test_id = ''", repository)}

    def forget_old(self) -> None:
        self._db.execute("DELETE FROM tests WHERE seen_at < ?", (time.time() - KEPT_S,))

    def _select(self, condition: str, *values: str | None) -> list[TestRecord]:
        query = f"SELECT {', '.join(TestRecord._fields)} FROM tests WHERE repository = ?1 AND {condition}"
        return [TestRecord(*row) for row in self._db.execute(query, values)]
