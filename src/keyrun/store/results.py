"""Executions, and the passes among them that may be reused."""

import json
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from keyrun.db.protocol import Records, batches, marks
from keyrun.model.environment import Package
from keyrun.model.errors import MachineError
from keyrun.model.ids import Key
from keyrun.model.results import Execution, Result
from keyrun.model.trust import LOCAL, Origin, Tier
from keyrun.store.blobs import Blobs

_COLUMNS = ", ".join(Execution._fields)
_IS_OWN = "repository = ? AND tier = ? AND scope = ?"
_SAME_FETCHES = "coalesce(fetches, '') = ?"
_COMPARED = 20


def readable_by(origin: Origin) -> tuple[str, list[str]]:
    """A condition for any table with a repository, a tier and a scope, and its values."""
    either = " OR ".join("tier = ? AND scope = ?" for _ in origin.readable)
    return f"repository = ? AND ({either})", [origin.repository, *(v for each in origin.readable for v in each[1:])]


class Results:
    """As work of one origin sees them: it writes its own, and reads only what it may trust."""

    def __init__(self, db: Records, blobs: Blobs, origin: Origin = LOCAL) -> None:
        self.origin = origin
        self._db = db
        self._blobs = blobs
        self._readable, self._readers = readable_by(origin)
        # On a server, a revocation may be the worker's, whose failures prove as little as its passes.
        self._believed = self._readable if origin == LOCAL else f"{self._readable} AND revoked IS NULL"

    def look_up(self, keys: Sequence[Key]) -> dict[Key, Result]:
        found = {}
        for batch in batches(keys):
            # The most trusted comes last, and so stays.
            query = f"""SELECT key, execution, outputs, flaky FROM results
                        WHERE key IN ({marks(batch)}) AND {self._readable} AND (expires_at IS NULL OR expires_at > ?)
                        {"" if self.origin == LOCAL else "ORDER BY tier DESC"}"""
            for key, execution, outputs, flaky in self._db.execute(query, (*batch, *self._readers, time.time())):
                found[key] = Result(execution, outputs, bool(flaky))
        return found

    def passed_only_before_merging(self, key: Key) -> bool:
        if self.origin.tier != "protected":
            return False
        query = f"SELECT 1 FROM results WHERE key = ? AND {_IS_OWN}"
        return bool(self._db.execute(query, (key, self.origin.repository, "shared", "")).fetchall())

    def forget(self, key: Key, execution: str) -> None:
        self._db.execute("DELETE FROM results WHERE key = ? AND execution = ?", (key, execution))

    def all(self) -> dict[Key, Result]:
        rows = self._db.execute(f"SELECT key, execution, outputs, flaky FROM results WHERE {_IS_OWN}", self.origin)
        return {key: Result(execution, outputs, bool(flaky)) for key, execution, outputs, flaky in rows}

    def revoke(self, key: Key, execution: str, why: str) -> None:
        self.forget(key, execution)
        self._db.execute("UPDATE executions SET revoked = ? WHERE id = ?", (why, execution))

    def why_revoked(self, key: Key) -> str | None:
        query = f"""SELECT revoked FROM executions WHERE key = ? AND {self._readable} AND revoked IS NOT NULL
                    ORDER BY recorded_at DESC"""
        return next((str(why) for (why,) in self._db.execute(query, (key, *self._readers)).fetchall()), None)

    def trust(self, key_id: str, public_key: bytes, tier: Tier = "local") -> None:
        query = """INSERT INTO signers (key_id, public_key, tier) VALUES (?, ?, ?)
                   ON CONFLICT (key_id) DO UPDATE SET public_key = excluded.public_key, tier = excluded.tier"""
        self._db.execute(query, (key_id, public_key.hex(), tier))

    def record(self, execution: Execution, *, reusable: bool) -> bool:
        """Returns whether the key has now both failed and passed. Of two passes the older stays, unless it expires."""
        if not self.is_signed(execution):
            message = f"the result for key {execution.key[:12]} is not signed by a key that this store trusts"
            raise MachineError("bad_signature", message, "Run it again.")
        now, own = time.time(), (execution.key, *self.origin)
        row = (*execution._replace(limits_enforced=json.dumps(execution.limits_enforced)), *self.origin, now, now)  # type: ignore[arg-type]
        self._db.execute(
            f"""INSERT INTO executions ({_COLUMNS}, repository, tier, scope, recorded_at, used_at)
                VALUES ({marks(row)})""",
            row,
        )
        if not reusable:
            return execution.verdict == "flaky"
        # A task that was served other bytes may end otherwise without being flaky.
        query = f"SELECT DISTINCT verdict FROM executions WHERE key = ? AND {self._believed} AND {_SAME_FETCHES}"
        rows = self._db.execute(query, (execution.key, *self._readers, execution.fetches or ""))
        verdicts = {verdict for (verdict,) in rows}
        flaky = "flaky" in verdicts or verdicts >= {"passed", "code"}
        if execution.is_reusable:
            self._db.execute(f"DELETE FROM results WHERE key = ? AND {_IS_OWN} AND expires_at IS NOT NULL", own)
            values = (*own, execution.id, execution.outputs, flaky, execution.expires_at)
            self._db.execute(f"INSERT INTO results VALUES ({marks(values)}) ON CONFLICT DO NOTHING", values)
        if flaky:
            self._db.execute(f"UPDATE results SET flaky = 1 WHERE key = ? AND {_IS_OWN}", own)
        return flaky

    def execution(self, execution_id: str) -> Execution | None:
        row = self._db.execute(f"SELECT {_COLUMNS} FROM executions WHERE id = ?", (execution_id,)).fetchone()
        return _execution(row) if row else None

    def latest_verdict(self, key: Key, since: float = 0) -> Execution | None:
        """The newest execution of this key that tested the code."""
        query = f"""SELECT {_COLUMNS} FROM executions
                    WHERE key = ? AND recorded_at >= ? AND verdict IN ('passed', 'flaky', 'code') AND {self._believed}
                    ORDER BY recorded_at DESC LIMIT 1"""
        row = self._db.execute(query, (key, since, *self._readers)).fetchone()
        return _execution(row) if row else None

    def verdicts_beside(self, execution: Execution) -> list[Execution]:
        """The newest other executions that tested the same code with the same downloads."""
        query = f"""SELECT {_COLUMNS} FROM executions
                    WHERE key = ? AND id != ? AND {_SAME_FETCHES} AND verdict IN ('passed', 'flaky', 'code')
                    AND {self._believed} ORDER BY recorded_at DESC LIMIT {_COMPARED}"""
        values = (execution.key, execution.id, execution.fetches or "", *self._readers)
        return list(map(_execution, self._db.execute(query, values)))

    def resolution(self, platform: str, request: str) -> tuple[Package, ...] | None:
        query = "SELECT packages FROM resolutions WHERE platform = ? AND request = ?"
        row = self._db.execute(query, (platform, request)).fetchone()
        return tuple(Package(*package) for package in decode_column(row[0])) if row else None

    def keep_resolution(self, platform: str, request: str, packages: tuple[Package, ...]) -> None:
        """The first one stays."""
        values = (platform, request, json.dumps(packages))
        self._db.execute("INSERT INTO resolutions VALUES (?, ?, ?) ON CONFLICT DO NOTHING", values)

    def is_signed(self, execution: Execution) -> bool:
        from keyrun.signing.dsse import key_id_of, verify
        from keyrun.signing.statement import attests

        envelope = self._blobs.read(execution.envelope) if execution.envelope else b""
        query = "SELECT public_key FROM signers WHERE key_id = ? AND tier = ?"
        row = self._db.execute(query, (ascii(key_id_of(envelope))[1:-1], self.origin.tier)).fetchone()
        try:
            return bool(row) and attests(verify(envelope, bytes.fromhex(row[0])), execution, self.origin)
        except ValueError:
            return False


def decode_column(text: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError) as error:
        raise sqlite3.OperationalError(f"a record is not valid JSON: {error}") from None


def _execution(row: tuple[Any, ...]) -> Execution:
    execution = Execution(*row)
    return execution._replace(limits_enforced=decode_column(row[Execution._fields.index("limits_enforced")]))
