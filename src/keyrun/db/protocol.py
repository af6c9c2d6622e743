"""What the store needs from a database. Queries are SQL that SQLite and PostgreSQL both take, with ? or ?N."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Rows(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Records(Protocol):
    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows: ...

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object: ...

    def transaction(self) -> AbstractContextManager[None]:
        """Writers take turns."""


def marks(values: Sequence[object]) -> str:
    """For `IN (…)` and `VALUES (…)`."""
    return ",".join("?" * len(values)) or "NULL"


def batches(values: Iterable[Any]) -> Iterator[list[Any]]:
    """Few enough for one query in an old SQLite."""
    listed = list(values)
    return (listed[start : start + 900] for start in range(0, len(listed), 900))
