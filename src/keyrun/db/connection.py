"""Opening the SQLite records, and setting them aside when they are damaged."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from keyrun.db.schema import FORMAT_VERSION, MIGRATIONS
from keyrun.model.errors import MachineError

BUSY_TIMEOUT_S = 60
_IMPLAUSIBLE_VERSION = 10_000


class Connection(sqlite3.Connection):
    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self:
            self.execute("BEGIN IMMEDIATE")
            yield


def connect(path: str) -> Connection:
    db = sqlite3.connect(path, timeout=BUSY_TIMEOUT_S, isolation_level=None, factory=Connection)
    try:
        _read_schema(db)
        # A power cut may lose the newest records, which costs misses, but cannot tear one.
        db.execute("PRAGMA synchronous = NORMAL")
        if _version(db) != FORMAT_VERSION:
            _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def set_aside_if_damaged(path: str, error: sqlite3.Error) -> str | None:
    """Returns the name under which the damaged file is kept, or None if the error had another cause."""
    with _turn(path):
        # Without a code, it is a stored value that does not decode, which SQLite's own check cannot see.
        undecodable = isinstance(error, sqlite3.OperationalError) and not hasattr(error, "sqlite_errorcode")
        if not undecodable and not _is_damaged(path):
            return None
        kept = f"{path}.damaged-{os.urandom(3).hex()}"
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                os.rename(path + suffix, kept + suffix)
        return kept


def _read_schema(db: sqlite3.Connection) -> None:
    """SQLite's errors quote the schema, and Python cannot raise one that quotes bytes that are not UTF-8."""
    try:
        db.execute("SELECT * FROM sqlite_master").fetchall()
    except UnicodeDecodeError:
        raise sqlite3.OperationalError("the schema is not text") from None


def _is_damaged(path: str) -> bool:
    try:
        with closing(sqlite3.connect(path)) as db, closing(sqlite3.connect(":memory:")) as model:
            version = _version(db)
            if not 0 <= version <= FORMAT_VERSION or db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                return True
            model.executescript(";".join(MIGRATIONS[:version]))
            return _columns(db) != _columns(model)
    except sqlite3.DatabaseError as error:
        damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
        return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in damage


def _columns(db: sqlite3.Connection) -> set[tuple[str, str]]:
    return set(db.execute("SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"))


@contextmanager
def _turn(path: str) -> Iterator[None]:
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _migrate(db: sqlite3.Connection, path: str) -> None:
    # SQLite's busy timeout does not cover a change of journal mode, so first runs take turns.
    with _turn(path):
        found = _version(db)
        if not 0 <= found < _IMPLAUSIBLE_VERSION:
            raise sqlite3.DatabaseError(f"{found} is no format version")
        if found > FORMAT_VERSION:
            raise MachineError(
                "store_too_new",
                f"{path} has format version {found}, and this keyrun reads up to {FORMAT_VERSION}",
                "Upgrade keyrun, or set KEYRUN_HOME to another folder.",
            )
        db.execute("PRAGMA journal_mode = WAL")
        for version, script in enumerate(MIGRATIONS[found:], found + 1):
            db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {version}; COMMIT")
