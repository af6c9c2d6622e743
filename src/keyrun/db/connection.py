"""Opening the SQLite records, and setting them aside when they are damaged."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from keyrun.db.schema import FORMAT_VERSION, MIGRATIONS
from keyrun.model.errors import MachineError

BUSY_TIMEOUT_S = 60


def connect(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_TIMEOUT_S, isolation_level=None)
    try:
        # A power cut may lose the newest records, which costs misses, but cannot tear one.
        db.execute("PRAGMA synchronous = NORMAL")
        if _version(db) != FORMAT_VERSION:
            _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def is_damage(error: sqlite3.Error) -> bool:
    """As opposed to a full disk, a lock or a lack of permission."""
    code = getattr(error, "sqlite_errorcode", None)
    if code is None:
        return isinstance(error, sqlite3.OperationalError)  # stored text that is not UTF-8
    damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
    return code & 0xFF in damage


def set_aside(path: str) -> str:
    """Keeps the damaged file for whoever wants to recover it, and returns its new name."""
    kept = f"{path}.damaged-{os.urandom(3).hex()}"
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, kept + suffix)
    return kept


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _migrate(db: sqlite3.Connection, path: str) -> None:
    # SQLite's busy timeout does not cover a change of journal mode, so first runs take turns.
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found = _version(db)
        if not 0 <= found <= FORMAT_VERSION:
            raise MachineError(
                "store_too_new",
                f"{path} has format version {found}, and this keyrun reads up to {FORMAT_VERSION}",
                "Upgrade keyrun, or set KEYRUN_HOME to another folder.",
            )
        db.execute("PRAGMA journal_mode = WAL")
        for version, script in enumerate(MIGRATIONS[found:], found + 1):
            db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {version}; COMMIT")
