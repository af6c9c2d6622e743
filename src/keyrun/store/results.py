"""Executions, and the passes among them that may be reused."""

import json
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from keyrun.model.environment import Package
from keyrun.model.errors import MachineError
from keyrun.model.ids import Key
from keyrun.model.results import LOCAL_TIER, Execution, Result
from keyrun.store.blobs import Blobs

_LOCAL = ("", LOCAL_TIER, "")
"""Repository, tier and scope. All clones under one home share their results."""
_IS_LOCAL = "repository = ? AND tier = ? AND scope = ?"
_COLUMNS = ", ".join(Execution._fields)
_KEYS_PER_QUERY = 900
_COMPARED = 20


class Results:
    def __init__(self, db: sqlite3.Connection, blobs: Blobs) -> None:
        self._db = db
        self._blobs = blobs

    def look_up(self, keys: Sequence[Key]) -> dict[Key, Result]:
        found = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            batch = keys[start : start + _KEYS_PER_QUERY]
            query = f"""SELECT key, execution, outputs, flaky FROM results
                        WHERE key IN ({",".join("?" * len(batch))}) AND {_IS_LOCAL}
                        AND (expires_at IS NULL OR expires_at > ?)"""
            for key, execution, outputs, flaky in self._db.execute(query, (*batch, *_LOCAL, time.time())):
                found[key] = Result(execution, outputs, bool(flaky))
        return found

    def forget(self, key: Key, execution: str) -> None:
        self._db.execute("DELETE FROM results WHERE key = ? AND execution = ?", (key, execution))

    def all(self) -> dict[Key, Result]:
        rows = self._db.execute(f"SELECT key, execution, outputs, flaky FROM results WHERE {_IS_LOCAL}", _LOCAL)
        return {key: Result(execution, outputs, bool(flaky)) for key, execution, outputs, flaky in rows}

    def revoke(self, key: Key, execution: str, why: str) -> None:
        self.forget(key, execution)
        self._db.execute("UPDATE executions SET revoked = ? WHERE id = ?", (why, execution))

    def why_revoked(self, key: Key) -> str | None:
        query = "SELECT revoked FROM executions WHERE key = ? AND revoked IS NOT NULL ORDER BY recorded_at DESC"
        return next((str(why) for (why,) in self._db.execute(query, (key,)).fetchall()), None)

    def trust(self, key_id: str, public_key: bytes) -> None:
        self._db.execute("INSERT OR REPLACE INTO signers VALUES (?, ?, ?)", (key_id, public_key.hex(), LOCAL_TIER))

    def record(self, execution: Execution, *, reusable: bool) -> bool:
        """Returns whether the key has now both failed and passed. Of two passes the older stays, unless it expires."""
        if not self.is_signed(execution):
            message = f"the result for key {execution.key[:12]} is not signed by a key that this store trusts"
            raise MachineError("bad_signature", message, "Run it again.")
        now = time.time()
        row = (*execution._replace(limits_enforced=json.dumps(execution.limits_enforced)), *_LOCAL, now, now)  # type: ignore[arg-type]
        self._db.execute(
            f"""INSERT INTO executions ({_COLUMNS}, repository, tier, scope, recorded_at, used_at)
                VALUES ({",".join("?" * len(row))})""",
            row,
        )
        if not reusable:
            return execution.verdict == "flaky"
        # A task that was served other bytes may end otherwise without being flaky.
        query = f"SELECT DISTINCT verdict FROM executions WHERE key = ? AND {_IS_LOCAL} AND fetches IS ?"
        verdicts = {verdict for (verdict,) in self._db.execute(query, (execution.key, *_LOCAL, execution.fetches))}
        flaky = "flaky" in verdicts or verdicts >= {"passed", "code"}
        if execution.is_reusable:
            query = f"DELETE FROM results WHERE key = ? AND {_IS_LOCAL} AND expires_at IS NOT NULL"
            self._db.execute(query, (execution.key, *_LOCAL))
            values = (execution.key, *_LOCAL, execution.id, execution.outputs, flaky, execution.expires_at)
            self._db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
        if flaky:
            self._db.execute(f"UPDATE results SET flaky = 1 WHERE key = ? AND {_IS_LOCAL}", (execution.key, *_LOCAL))
        return flaky

    def execution(self, execution_id: str) -> Execution | None:
        row = self._db.execute(f"SELECT {_COLUMNS} FROM executions WHERE id = ?", (execution_id,)).fetchone()
        return _execution(row) if row else None

    def latest_verdict(self, key: Key, since: float = 0) -> Execution | None:
        """The newest execution of this key that tested the code."""
        query = f"""SELECT {_COLUMNS} FROM executions
                    WHERE key = ? AND recorded_at >= ? AND verdict IN ('passed', 'flaky', 'code') AND {_IS_LOCAL}
                    ORDER BY recorded_at DESC LIMIT 1"""
        row = self._db.execute(query, (key, since, *_LOCAL)).fetchone()
        return _execution(row) if row else None

    def verdicts_beside(self, execution: Execution) -> list[Execution]:
        """The newest other executions that tested the same code with the same downloads."""
        query = f"""SELECT {_COLUMNS} FROM executions
                    WHERE key = ? AND id != ? AND fetches IS ? AND verdict IN ('passed', 'flaky', 'code')
                    AND {_IS_LOCAL} ORDER BY recorded_at DESC LIMIT {_COMPARED}"""
        return list(map(_execution, self._db.execute(query, (execution.key, execution.id, execution.fetches, *_LOCAL))))

    def resolution(self, platform: str, request: str) -> tuple[Package, ...] | None:
        query = "SELECT packages FROM resolutions WHERE platform = ? AND request = ?"
        row = self._db.execute(query, (platform, request)).fetchone()
        return tuple(Package(*package) for package in decode_column(row[0])) if row else None

    def keep_resolution(self, platform: str, request: str, packages: tuple[Package, ...]) -> None:
        """The first one stays."""
        values = (platform, request, json.dumps(packages))
        self._db.execute("INSERT OR IGNORE INTO resolutions VALUES (?, ?, ?)", values)

    def is_signed(self, execution: Execution) -> bool:
        from keyrun.signing.dsse import verify
        from keyrun.signing.statement import statement

        envelope = self._blobs.read(execution.envelope) if execution.envelope else b""
        query = "SELECT public_key FROM signers WHERE tier = ?"
        for (public_key,) in self._db.execute(query, (LOCAL_TIER,)).fetchall():
            try:
                if verify(envelope, bytes.fromhex(public_key)) == statement(execution, LOCAL_TIER):
                    return True
            except ValueError:
                continue
        return False


def decode_column(text: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError) as error:
        raise sqlite3.OperationalError(f"a record is not valid JSON: {error}") from None


def _execution(row: tuple[Any, ...]) -> Execution:
    execution = Execution(*row)
    return execution._replace(limits_enforced=decode_column(row[Execution._fields.index("limits_enforced")]))
