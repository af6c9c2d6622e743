"""A server's records, on SQLite or PostgreSQL. On both, writers take turns, so one argument for safety serves."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from itertools import count
from typing import Any

import sqlalchemy

from keyrun.db.connection import BUSY_TIMEOUT_S

_WRITERS_TURN = 0x6B657972756E
_STALLED_MS = 60_000
"""PostgreSQL ends a session that holds the writers' turn and has gone quiet, as when its machine has died."""


class Fetched(list[Any]):
    def fetchone(self) -> Any:
        return self[0] if self else None

    def fetchall(self) -> list[Any]:
        return self


class _Open(threading.local):
    connection: sqlalchemy.Connection | None = None
    afterwards: list[Callable[[], object]]


class Database:
    """Safe to share between threads. A statement belongs to its thread's transaction, if there is one."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_sqlite = url.startswith("sqlite:")
        options: dict[str, Any] = {"connect_args": {"timeout": BUSY_TIMEOUT_S}}
        if not self.is_sqlite:
            stalled = f"-c idle_in_transaction_session_timeout={_STALLED_MS}"
            options = {"connect_args": {"connect_timeout": 10, "options": stalled}, "pool_pre_ping": True}
        address = re.sub(r"^postgres(ql)?:", "postgresql+psycopg:", url)
        self._engine = sqlalchemy.create_engine(
            address, isolation_level="AUTOCOMMIT", pool_size=8, max_overflow=16, hide_parameters=True, **options
        )
        self._open = _Open()
        # Waiting here is quicker than SQLite's sleeps, and holds no connection.
        self._turn = threading.Lock()
        if self.is_sqlite:
            self.execute("PRAGMA journal_mode = WAL")

    def close(self) -> None:
        self._engine.dispose()

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Fetched:
        text, order = _translated(query, self.is_sqlite)
        with self._connected() as connection:
            result = connection.exec_driver_sql(text, tuple([_storable(values[n]) for n in order]))
            return Fetched(map(tuple, result.fetchall()) if result.returns_rows else ())

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> None:
        text, order = _translated(query, self.is_sqlite)
        if listed := [tuple([_storable(row[n]) for n in order]) for row in rows]:
            with self.transaction():
                self.connection.exec_driver_sql(text, listed)

    def value(self, query: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.execute(query, values)
        return rows[0][0] if rows else None

    def column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.execute(query, values)]

    @property
    def connection(self) -> sqlalchemy.Connection:
        assert self._open.connection, "there is no transaction"
        return self._open.connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it."""
        if self._open.connection:
            yield
            return
        begin = ["BEGIN IMMEDIATE"] if self.is_sqlite else ["BEGIN", f"SELECT pg_advisory_xact_lock({_WRITERS_TURN})"]
        with self._turn, self._between(begin):
            yield
        for call in self._open.afterwards:
            call()

    def snapshot(self) -> AbstractContextManager[None]:
        """Reads see one moment, and hold no writer up."""
        return self._between(["BEGIN" if self.is_sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"])

    def after_commit(self, call: Callable[[], object]) -> None:
        self._open.afterwards.append(call)

    @contextmanager
    def _between(self, begin: list[str]) -> Iterator[None]:
        with self._engine.connect() as connection:
            self._open.connection, self._open.afterwards = connection, []
            try:
                for statement in begin:
                    connection.exec_driver_sql(statement)
                yield
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                if not connection.invalidated:
                    connection.connection.rollback()
                raise
            finally:
                self._open.connection = None

    def _connected(self) -> AbstractContextManager[sqlalchemy.Connection]:
        return nullcontext(self._open.connection) if self._open.connection else self._engine.connect()


@lru_cache(1024)
def _translated(query: str, for_sqlite: bool) -> tuple[str, list[int]]:
    """In the driver's spelling, with the position of each value."""
    unnumbered = count()
    order = [int(number) - 1 if number else next(unnumbered) for number in re.findall(r"\?(\d*)", query)]
    return re.sub(r"\?\d*", "?" if for_sqlite else "%s", query if for_sqlite else query.replace("%", "%%")), order


def _storable(value: Any) -> Any:
    """PostgreSQL takes no boolean for a number, and no null character or surrogate in text."""
    if type(value) is str:
        if value.isascii() and "\0" not in value:
            return value
        return value.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    return int(value) if type(value) is bool else value
