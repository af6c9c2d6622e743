"""Look-ups from an event loop, where a thread and SQLAlchemy would cost ten times what the query does."""

import asyncio
import sqlite3
import time
from typing import Any

from keyrun.db.server import Database

_REMEMBERED = 10_000


class QuickReads:
    """For one loop: a few rows, by an index, with plain ? and values that need no escaping."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._own: sqlite3.Connection | None = None
        self._answers: dict[tuple[str, tuple[Any, ...]], list[Any]] = {}
        self._version, self._looked_at = 0, 0.0
        self._asked_at = 0.0

    def as_of(self, arrived_at: float) -> None:
        """Answers from now on see all that was committed before this moment, by time.monotonic().

        So requests that arrive together share one look at whether anything has changed."""
        self._asked_at = max(self._asked_at, arrived_at)

    async def rows(self, query: str, values: tuple[Any, ...]) -> list[Any]:
        if not self._db.is_sqlite:
            return await asyncio.to_thread(self._db.execute, query, values)
        if self._own is None:  # SQLite's readers never wait
            self._own = sqlite3.connect(self._db.url.removeprefix("sqlite:///"), check_same_thread=False)
        if self._looked_at <= self._asked_at:
            now, (version,) = time.monotonic(), self._own.execute("PRAGMA data_version").fetchall()[0]
            if version != self._version or len(self._answers) > _REMEMBERED:
                self._answers.clear()
            self._version, self._looked_at = version, now
        if (answer := self._answers.get((query, values))) is None:
            answer = self._answers[query, values] = self._own.execute(query, values).fetchall()
        return answer
