"""Tasks' secrets. Each is bound to a task, a pattern of protected branches and a lane."""

import time
from fnmatch import fnmatchcase
from typing import NamedTuple

from keyrun.auth.vault import Vault
from keyrun.db.server import Database
from keyrun.model.errors import UsageError
from keyrun.model.task import unsharded
from keyrun.model.units import KIB

SIZES = range(4, 48 * KIB + 1)
"""Masking a shorter one would shred the log, and give it away."""

_BINDING = "repository, name, task, branch, lane"


class Binding(NamedTuple):
    repository: str
    name: str
    task: str
    branch: str
    lane: str


class Secrets:
    def __init__(self, db: Database, vault: Vault) -> None:
        self._db = db
        self._vault = vault

    def set(self, binding: Binding, value: str) -> None:
        if len(value.encode()) not in SIZES or "\0" in value:
            message = "a secret is text of 4 bytes to 48 KiB, with no null character"
            hint = "Give it on standard input, as in `< key.txt`. Encode one that is not text with base64."
            raise UsageError("bad_secret", message, hint)
        self._db.execute(
            f"""INSERT INTO secrets VALUES (?, ?, ?, ?, ?, ?, ?)
                ON CONFLICT ({_BINDING}) DO UPDATE SET sealed = excluded.sealed, updated_at = excluded.updated_at""",
            (*binding, self._vault.seal(value, *binding), time.time()),
        )

    def bindings(self, repository: str) -> list[tuple[Binding, float]]:
        query = f"SELECT {_BINDING}, updated_at FROM secrets WHERE repository = ? ORDER BY {_BINDING}"
        return [(Binding(*row[:-1]), row[-1]) for row in self._db.execute(query, (repository,))]

    def delete(self, binding: Binding) -> None:
        self._db.execute(f"DELETE FROM secrets WHERE ({_BINDING}) = (?, ?, ?, ?, ?)", binding)

    def value_for(self, asked: Binding) -> str | None:
        """`asked` has a branch in place of a pattern. The binding that names it exactly wins, then the longest."""
        query = "SELECT branch, sealed FROM secrets WHERE repository = ? AND name = ? AND task = ? AND lane = ?"
        asked = asked._replace(task=unsharded(asked.task))
        rows = self._db.execute(query, (asked.repository, asked.name, asked.task, asked.lane))
        for pattern, sealed in sorted(rows, key=lambda row: (row[0] != asked.branch, -len(row[0]), row[0])):
            if fnmatchcase(asked.branch, pattern):
                return self._vault.open(sealed, *asked._replace(branch=pattern))
        return None
