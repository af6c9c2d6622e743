"""Who read what, from which tier. A read only leaves a note, and the notes are written together each second."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar

from keyrun.cache.entries import Entry
from keyrun.cache.rule import SERVER
from keyrun.db.server import Database
from keyrun.model.times import DAY_S

T = TypeVar("T")

FLUSH_S = 1
MISS = "miss"


class Tally:
    """Safe to share between threads."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.has_others = not db.is_sqlite
        """Whether another process may be serving reads."""
        self._flushing = threading.Lock()
        self.uses = deque[tuple[Entry, str | None]]()
        """With its reader, or None if it was only seen to be there."""
        self.restores = deque[tuple[tuple[str, str, str, str, str], int, int, float]]()
        """Reader, repository, protocol, key and tier; then times, bytes and seconds."""

    def flush(self) -> None:
        """Not inside a transaction."""
        with self._flushing:
            uses, restores = list(_drained(self.uses)), list(_drained(self.restores))
            try:
                if uses or restores:
                    self._write(uses, restores)
            except Exception:
                self.uses.extendleft(reversed(uses))  # a purge must be able to name these readers
                raise

    def settle(self) -> None:
        """Returns when every server of this database has had time to write its notes."""
        if self.has_others:
            time.sleep(1.5 * FLUSH_S)
        self.flush()

    def _write(self, uses: list[tuple[Entry, str | None]], restores: list[Any]) -> None:
        now, reads, used = time.time(), dict[tuple[str, str], int](), dict[Entry, int]()
        for position, (entry, reader) in enumerate(uses):
            used[entry] = position
            if reader and entry.writer not in (reader, SERVER):
                reads[entry.writer, reader] = reads.get((entry.writer, reader), 0) + 1
        alike = _summed(restores)
        counts = _summed([((now // DAY_S, *key[1:3], key[4]), *sums) for key, sums in alike.items()])
        with self._db.transaction():
            self._db.executemany(
                "UPDATE cache_entries SET used_at = ? WHERE space = ? AND protocol = ? AND key = ?",
                [(now + position / 1e6, *entry[:3]) for entry, position in used.items()],
            )
            self._db.executemany(
                """INSERT INTO cache_reads AS old VALUES (?1, ?2, ?3, ?4, ?4) ON CONFLICT (writer, reader)
                   DO UPDATE SET reads = old.reads + excluded.reads, last_at = excluded.last_at""",
                [(*pair, times, now) for pair, times in reads.items()],
            )
            self._db.executemany(
                "INSERT INTO cache_restores VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [(now, *key, *sums) for key, sums in alike.items() if key[4] != MISS],
            )
            self._db.executemany(
                """INSERT INTO cache_counts AS old VALUES (?, ?, ?, ?, ?, ?, ?)
                   ON CONFLICT (day, repository, protocol, tier) DO UPDATE SET times = old.times + excluded.times,
                   bytes = old.bytes + excluded.bytes, seconds = old.seconds + excluded.seconds""",
                [(int(day), *key, *sums) for (day, *key), sums in counts.items()],
            )


def _drained(notes: deque[T]) -> Iterator[T]:
    return (notes.popleft() for _ in range(len(notes)))


def _summed(rows: list[Any]) -> dict[Any, tuple[int, int, float]]:
    sums: dict[Any, tuple[int, int, float]] = {}
    for key, times, size, seconds in rows:
        old = sums.get(key, (0, 0, 0))
        sums[key] = old[0] + times, old[1] + size, old[2] + seconds
    return sums
