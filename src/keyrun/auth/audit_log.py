"""The audit log: who changed what. Entries are only ever added, in the transaction of the change itself."""

import time
from typing import NamedTuple

from keyrun.auth.roles import Caller
from keyrun.db.protocol import marks
from keyrun.db.server import Database
from keyrun.db.table import Table


class Entry(NamedTuple):
    number: int
    at: float
    actor: str
    action: str
    repository: str | None
    subject: str


_ENTRIES = Table("audit_log", Entry)


def note(db: Database, actor: Caller | str, action: str, subject: str, repository: str | None = None) -> None:
    name = actor if isinstance(actor, str) else actor.label
    _ENTRIES.insert(db, Entry(0, time.time(), name, action, repository, subject))


def entries(db: Database, caller: Caller, before: int, limit: int) -> list[Entry]:
    scope = caller.repositories
    visible = "" if scope is None else f"repository IN ({marks(scope)}) AND"
    return _ENTRIES.select(db, f"{visible} number < ? ORDER BY number DESC LIMIT ?", *(scope or ()), before, limit)
